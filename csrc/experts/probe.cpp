// The self-test of PyTorch's grouped products, with the strides that our layers give them.
#include "experts/routes.h"
#include "ops/ops.h"
#include "ops/selection.h"

namespace tfp8::ops {
namespace {

constexpr int64_t kExperts = 3, kRows = 96, kInputs = 80, kOutputs = 48;
constexpr std::array<int32_t, kExperts> kProbeEnds = {16, 64, kRows};

// Small integers times powers of two, which differ between neighbouring rows and columns.
Tensor exact_values(int64_t rows, int64_t cols) {
  const Tensor row = at::arange(rows, at::kLong).unsqueeze(1);
  const Tensor col = at::arange(cols, at::kLong);
  const Tensor digits = (row * row + 3 * col * col + row * col).remainder(31).remainder(5) - 2;
  return digits * (row.remainder(3) + col.remainder(2)).to(at::kFloat).exp2();
}

// Room for a rounding to BF16. A misplaced scale is off by a factor of two.
bool agree(const Tensor& found, const Tensor& expected) {
  return ((found.cpu() - expected).abs() <= expected.abs() / 128).all().item<bool>();
}

}  // namespace

std::string probe_grouped_product(c10::Device device) {
  const Tensor x = exact_values(kRows, kInputs);
  const Tensor dy = exact_values(kRows, kOutputs);
  const Tensor of_expert = at::arange(kExperts, at::kFloat).exp2().view({-1, 1, 1});
  const Tensor w =
      exact_values(kExperts * kOutputs, kInputs).view({kExperts, -1, kInputs}) * of_expert;
  const Groups on_host{at::tensor(at::ArrayRef(kProbeEnds)), {}};
  const Groups groups{on_host.ends.to(device), {}};
  const Tensor output = experts::matmul_by_slices(x, w, on_host);
  const Tensor input_grad = experts::matmul_by_slices(dy, w.transpose(1, 2), on_host);
  const Tensor weight_grad = experts::matmul_by_slices(dy.t(), x.t(), on_host);

  const auto moved = [&](const Tensor& values) { return values.to(device, at::kBFloat16); };
  const auto cast = [&](const Tensor& values) {
    return cast_blocks({{moved(values)}}, {Format::E4M3, Grain::Row},
                       {.straight = true, .transposed = true});
  };
  const auto product = [&](const Operand& left, const Operand& right, const Tensor& like) {
    const bool fast = like.is_same(output);
    return experts::borrowed_product(
        {{left, right, {}, false, fast}, groups, like.size(-2), like.size(-1), at::kFloat});
  };
  const CastResult x8 = cast(x), dy8 = cast(dy), w8 = cast(w.flatten(0, 1));
  const Operand stacked{w8.straight.data.view_as(w), w8.straight.scales.view({kExperts, -1}),
                        w8.straight.spec};
  const Operand beside{w8.transposed.data.view({kInputs, kExperts, -1}).transpose(0, 1),
                       w8.transposed.scales.expand({kExperts, -1}), w8.transposed.spec};

  if (!agree(product(x8.straight, stacked, output), output)) return "an output was wrong";
  if (!agree(product(dy8.straight, beside, input_grad), input_grad)) {
    return "an input gradient was wrong";
  }
  if (!agree(product(dy8.transposed, x8.transposed, weight_grad), weight_grad)) {
    return "a weight gradient was wrong";
  }
  const bool bf16_agrees =
      agree(experts::borrowed_matmul(moved(x), moved(w), groups.ends), output) &&
      agree(experts::borrowed_matmul(moved(dy).t(), moved(x).t(), groups.ends), weight_grad);
  return bf16_agrees ? "" : "a product in BF16 was wrong";
}

}  // namespace tfp8::ops
