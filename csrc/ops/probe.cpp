// The self-test that runs on first use of a GPU, so that a bad build never gives silent nonsense.
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include "backends/backend.h"
#include "ops/ops.h"
#include "ops/selection.h"

namespace tfp8::ops {
namespace {

// Ragged, and wider than a tile. An amax of 7 makes the scale a power of two in both formats, and
// the sums stay far inside the 14 bits that Hopper's accumulator keeps.
Tensor small_integers(int64_t rows, int64_t cols) {
  const Tensor index = at::arange(rows * cols, at::kLong);
  Tensor values = ((index * index + index * rows).remainder(31).remainder(5) - 2).to(at::kFloat);
  values.select(0, cols + 1).fill_(7);
  return values.view({rows, cols});
}

// Times powers of two that differ between neighbouring rows, blocks and tiles.
Tensor uneven_integers(int64_t rows, int64_t cols) {
  const Tensor row = at::arange(rows, at::kLong).unsqueeze(1);
  const Tensor col = at::arange(cols, at::kLong);
  const Tensor exponent = row.remainder(3) + row.floor_divide(kBlockSide) + col.floor_divide(96);
  return small_integers(rows, cols) * exponent.to(at::kFloat).exp2();
}

std::string probe_tensor_scales(c10::Device device) {
  const Tensor input = small_integers(37, 150);
  const Tensor weight = small_integers(48, 150);
  const Tensor grad = small_integers(37, 48);
  const Tensor bias = small_integers(3, 16).flatten();

  const auto cast_on_device = [&](const Tensor& values, Format format) {
    return cast({{values.to(device, at::kBFloat16)}}, {format}, {}, false,
                {.straight = true, .transposed = true, .sums = at::kFloat});
  };
  const CastResult x = cast_on_device(input, Format::E4M3);
  const CastResult w = cast_on_device(weight, Format::E4M3);
  const CastResult g = cast_on_device(grad, Format::E5M2);

  const Tensor bytes = (input * 64).to(at::kFloat8_e4m3fn).view(at::kByte);
  if (!x.straight.data.cpu().slice(0, 0, 37).slice(1, 0, 150).equal(bytes))
    return "a cast gave wrong bytes";
  if (!g.sums.cpu().equal(grad.sum(0))) return "a bias gradient was wrong";

  const Tensor output = product(x.straight, w.straight, {37, 48, 150},
                                bias.to(device, at::kBFloat16), at::kBFloat16, true);
  if (!output.cpu().equal(at::linear(input, weight, bias).to(at::kBFloat16))) {
    return "a forward product was wrong";
  }
  const Tensor weight_grad =
      product(g.transposed, x.transposed, {48, 150, 37}, {}, at::kFloat, false);
  return weight_grad.cpu().equal(grad.t().mm(input)) ? "" : "a weight gradient was wrong";
}

bool casts_rightly(c10::Device device, Grain grain) {
  const Tensor values = uneven_integers(144, 200);
  const CastResult result = cast_blocks({{values.to(device, at::kBFloat16)}}, {Format::E4M3, grain},
                                        {.straight = true, .transposed = true});
  return dequantize(result.straight, 144, 200).cpu().equal(values) &&
         dequantize(result.transposed, 200, 144).cpu().equal(values.t());
}

enum class Ending { Plain, Bias, Accumulate };

// A product that the backend declines counts as right, since ATen then computes it.
bool multiplies_rightly(c10::Device device, Grain left, Grain right, Ending ending,
                        bool free_scales = false) {
  // The depth pads to 16 but not to 32. Ragged rows would keep blocks from accumulating in place.
  constexpr int64_t kCols = 144, kDepth = 200;
  const int64_t rows = ending == Ending::Bias ? 37 : 48;
  const Tensor input = uneven_integers(rows, kDepth);
  const Tensor weight = uneven_integers(kCols, kDepth);
  const Tensor bias = 64 * small_integers(3, kCols / 3).flatten();
  const auto operand = [&](const Tensor& values, Grain grain) {
    const SourceTensors source{{values.to(device, at::kBFloat16)}};
    const CastSpec spec{Format::E4M3, grain, ScaleSource::Measured, 0, /*power_of_two=*/true};
    const CastOutputs outputs{.straight = true};
    return grain == Grain::Tensor ? cast(source, spec, {}, false, outputs).straight
                                  : cast_blocks(source, spec, outputs).straight;
  };

  const Tensor out = bias.repeat({rows, 1}).to(device, at::kBFloat16);
  Operand stored = operand(weight, right);
  const double factor = free_scales ? 1.25 : 1;
  if (free_scales) stored.scales.mul_(factor);
  stored.spec.free_scales = free_scales;
  const ProductTensors product{
      .left = operand(input, left),
      .right = stored,
      .bias = ending == Ending::Bias ? bias.to(device, at::kBFloat16) : Tensor(),
      .accumulate = ending == Ending::Accumulate,
      .fast_accumulation = false};
  if (backend_for(device).product(out, product).declined) return true;
  const Tensor sums = input.mm(weight.t()) * factor;
  const Tensor addend = ending == Ending::Plain ? at::zeros_like(bias) : bias;
  // Room for two roundings to BF16. A misplaced scale is off by a factor of two.
  const Tensor allowed = (sums.abs() + addend.abs()) / 128;
  return ((out.cpu() - (sums + addend)).abs() <= allowed).all().item<bool>();
}

// Finer scales reach the hardware in a different way on each card. A wrong one costs only its own
// recipe the FP8 product.
void probe_fine_scales(c10::Device device, Grain left, Grain right, const std::string& name) {
  try {
    for (const Ending ending : {Ending::Plain, Ending::Bias, Ending::Accumulate}) {
      if (multiplies_rightly(device, left, right, ending)) continue;
      return bar_product(left, "a product with " + name + " scales was wrong");
    }
    if (right != Grain::Micro &&
        !multiplies_rightly(device, left, right, Ending::Bias, /*free_scales=*/true)) {
      bar_product(left, "a product with free " + name + " scales was wrong");
    }
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const std::exception& error) {
    bar_product(left, "with " + name + " scales, " + error.what());
  }
}

}  // namespace

std::string probe(c10::Device device) {
  const at::NoGradGuard no_grad;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  if (std::string fault = probe_tensor_scales(device); !fault.empty()) return fault;
  if (!multiplies_rightly(device, Grain::Tensor, Grain::Tensor, Ending::Accumulate)) {
    return "an accumulating product was wrong";
  }
  for (const Grain grain : {Grain::Row, Grain::Block, Grain::Tile, Grain::Micro}) {
    if (!casts_rightly(device, grain)) return "a cast with fine scales was wrong";
  }
  probe_fine_scales(device, Grain::Row, Grain::Row, "row");
  probe_fine_scales(device, Grain::Block, Grain::Block, "block");
  probe_fine_scales(device, Grain::Block, Grain::Tile, "block");
  probe_fine_scales(device, Grain::Micro, Grain::Micro, "MX");
  return "";
}

}  // namespace tfp8::ops
