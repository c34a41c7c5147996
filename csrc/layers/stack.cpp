#include "layers/stack.h"

#include "experts/routes.h"
#include "layers/stored.h"

namespace tfp8::layers {

Tensor Stack::matrix_of(const Tensor& weights) const {
  const Tensor stored = beside ? weights.transpose(1, 2) : weights;
  const Tensor joined = padded_to(stored, kOperandAlignment, 1).flatten(0, 1);
  return beside ? joined.t() : joined;
}

Tensor Stack::weights_of(const Tensor& matrix) const {
  const c10::SymInt& size = beside ? inputs : outputs;
  const Tensor stored = (beside ? matrix.t() : matrix)
                            .unflatten_symint(0, {experts, sym_padded(size, Grain::Row)})
                            .narrow_symint(1, 0, size);
  return beside ? stored.transpose(1, 2) : stored;
}

Operand Stack::operand_of(const Operand& cast, bool transposed) const {
  const c10::SymDimVector joined = {experts, sym_padded(beside ? inputs : outputs, Grain::Row)};
  if (beside == transposed) {
    return {cast.data.unflatten_symint(0, joined), cast.scales.view_symint(joined), cast.spec};
  }
  return {cast.data.unflatten_symint(1, joined).transpose(0, 1),
          cast.scales.expand_symint({experts, cast.scales.sym_size(0)}), cast.spec};
}

Tensor Stack::matrix_gradient(const Operand& grad, const Operand& input, at::ScalarType dtype,
                              bool fast) const {
  const Operand& left = beside ? input : grad;
  const ops::ProductSizes sizes{left.data.sym_size(0), beside ? outputs : inputs,
                                left.data.sym_size(1)};
  const Tensor joined =
      ops::grouped_product(left, beside ? grad : input, groups, sizes, {}, dtype, fast)
          .flatten(0, 1);
  return beside ? joined.t() : joined;
}

// As a product, which needs neither atomics nor the sizes on the host.
Tensor Stack::sums(const Tensor& rows) const {
  const Tensor ones = at::ones_symint({rows.sym_size(0), 1}, rows.options());
  return ops::grouped_matmul(rows.t(), ones.t(), groups).squeeze(2);
}

Tensor Stack::spread(const Tensor& lines, const c10::SymInt& rows) const {
  return lines.index_select(0, experts::experts_of_rows(groups.ends, rows));
}

}  // namespace tfp8::layers
