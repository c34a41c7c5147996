// A grouped product as ordinary ones, on views of its operands.
#include "backends/portable/portable.h"
#include "experts/routes.h"
#include "ops/matmul.h"
#include "ops/selection.h"

namespace tfp8::experts {
namespace {

struct Range {
  int64_t start, size;
  int64_t count;  // of rows that are no padding
};

std::vector<Range> ranges_of(const Groups& groups, int64_t length) {
  const bool counted = groups.table.defined();
  const Tensor table = (counted ? groups.table : groups.ends.unsqueeze(0)).cpu();
  const auto entries = table.accessor<int32_t, 2>();
  std::vector<Range> ranges;
  int64_t start = 0;
  for (int64_t expert = 0; expert < table.size(1); ++expert) {
    const int64_t end = entries[0][expert];
    const int64_t count = counted ? entries[1][expert] : end - start;
    TORCH_CHECK_VALUE(count >= 0 && start + count <= end && end <= length && padded(end) == end,
                      "expert ", expert, " cannot have ", count, " rows between ", start, " and ",
                      end, " of ", length);
    ranges.push_back({start, end - start, count});
    start = end;
  }
  return ranges;
}

// Zeroes the rows from `done` up to `row`.
void clear_up_to(const Tensor& out, int64_t done, int64_t row) {
  if (row > done) out.narrow(0, done, row - done).zero_();
}

Operand some_rows(const Operand& operand, int64_t start, int64_t count) {
  // A row's scales lie along the grid's last axis, for rows and for blocks.
  return {operand.data.narrow(0, start, count), operand.scales.narrow(-1, start, count),
          operand.spec};
}

std::vector<PlacedProduct> over_rows(const Tensor& out, const GroupedProduct& grouped, bool exact) {
  const auto& [left, right, bias, accumulate, fast] = grouped.product;
  const std::vector<Range> ranges = ranges_of(grouped.groups, out.size(0));
  std::vector<PlacedProduct> products;
  int64_t done = 0;
  for (int64_t expert = 0; expert < std::ssize(ranges); ++expert) {
    const auto [start, size, count] = ranges[expert];
    if (count == 0) continue;
    const int64_t rows = exact ? count : size;
    clear_up_to(out, std::exchange(done, start + rows), start);
    products.push_back({out.narrow(0, start, rows),
                        {some_rows(left, start, padded(rows)),
                         {right.data[expert], right.scales[expert], right.spec},
                         bias.defined() ? bias[expert] : Tensor(),
                         accumulate,
                         fast}});
  }
  clear_up_to(out, done, out.size(0));
  return products;
}

std::vector<PlacedProduct> over_depth(const Tensor& out, const GroupedProduct& grouped) {
  const std::vector<Range> ranges = ranges_of(grouped.groups, grouped.product.left.data.size(1));
  std::vector<PlacedProduct> products;
  int64_t done = 0;
  for (int64_t expert = 0; expert < std::ssize(ranges); ++expert) {
    const auto [start, size, count] = ranges[expert];
    if (count == 0) continue;
    clear_up_to(out, std::exchange(done, expert + 1), expert);
    ProductTensors product = grouped.product;
    for (Operand* operand : {&product.left, &product.right}) {
      operand->data = operand->data.narrow(1, start, padded(count));
    }
    products.push_back({out[expert], std::move(product)});
  }
  clear_up_to(out, done, out.size(0));
  return products;
}

}  // namespace

Tensor product_by_slices(const GroupedProduct& grouped) {
  const Operand& left = grouped.product.left;
  const at::TensorOptions options = left.data.options().dtype(grouped.dtype);
  Tensor out = grouped.divides_rows()
                   ? at::empty({grouped.rows, grouped.cols}, options)
                   : at::empty({grouped.groups.ends.size(0), grouped.rows, grouped.cols}, options);
  if (out.numel() == 0 || left.data.size(1) == 0) return out.zero_();

  const Backend& backend = ops::backend_for(out.device());
  const std::vector<PlacedProduct> products =
      grouped.divides_rows() ? over_rows(out, grouped, backend.grouping() == Grouping::Exact)
                             : over_depth(out, grouped);
  if (products.empty()) return out;
  Declined answer = ops::barred_product(backend, left.spec.grain);
  if (!answer.declined) answer = backend.products(products);
  if (!answer.declined) return out;
  if (!answer.warning.empty()) ops::warn_once(answer.warning);
  for (const auto& [part, product] : products) portable::widened_product(part, product);
  return out;
}

Tensor matmul_by_slices(const Tensor& left, const Tensor& right, const Groups& groups) {
  const bool divides_rows = right.dim() == 3;
  const std::vector<Range> ranges = ranges_of(groups, left.size(divides_rows ? 0 : 1));
  Tensor out = divides_rows ? left.new_zeros({left.size(0), right.size(1)})
                            : left.new_zeros({std::ssize(ranges), left.size(0), right.size(0)});
  for (int64_t expert = 0; expert < std::ssize(ranges); ++expert) {
    const auto [start, size, count] = ranges[expert];
    if (count == 0) continue;
    if (divides_rows) {
      out.narrow(0, start, count)
          .copy_(ops::multiplied(left.narrow(0, start, count), right[expert].t()));
    } else {
      out[expert].copy_(
          ops::multiplied(left.narrow(1, start, count), right.narrow(1, start, count).t()));
    }
  }
  return out;
}

}  // namespace tfp8::experts
