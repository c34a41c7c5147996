// adam_step, for many parameters at once; and the conversions of an 8-bit moment, for checkpoints.
#include <cmath>

#include "backends/portable/portable.h"
#include "ops/operator.h"
#include "ops/selection.h"

namespace tfp8::ops {
namespace {

// A card's kernel numbers its packets of 16 in 32 bits.
constexpr int64_t kMostBlocks = int64_t{1} << 30;
constexpr int64_t kConvertedAtOnce = int64_t{1} << 20;

c10::SymInt last_size(const Tensor& tensor) { return tensor.dim() == 0 ? 1 : tensor.sym_size(-1); }

c10::SymDimVector scales_shape(const Tensor& values) {
  TORCH_CHECK_VALUE(values.dim() > 0, "8-bit moments need a row, but the shape is []");
  c10::SymDimVector shape(values.sym_sizes());
  shape.back() = sym_ceil_div(shape.back(), kMomentBlock);
  return shape;
}

Moments moments_of(const Tensor& moment) {
  if (moment.scalar_type() == at::kByte) return Moments::Fp8;
  if (moment.scalar_type() == at::kBFloat16) return Moments::BFloat16;
  check_dtype(moment, "a moment that is neither uint8 nor bfloat16", at::kFloat);
  return Moments::Float32;
}

WeightForm form_of(const Tensor& weight, bool has_extra) {
  const Dtype dtype = dtype_of(weight.scalar_type(), "a parameter");
  if (dtype == Dtype::BFloat16) return has_extra ? WeightForm::Remainder : WeightForm::Stochastic;
  return dtype == Dtype::Float32 ? WeightForm::Float32 : WeightForm::Master;
}

// The first parameter sets the dtypes of all.
void check_parameter(const AdamRule& rule, const AdamTensors& each, const AdamTensors& first) {
  const auto check = [&](const Tensor& tensor, const char* what, at::ScalarType dtype,
                         c10::SymIntArrayRef shape) {
    check_shape(tensor, what, shape, first.weight.device());
    check_dtype(tensor, what, dtype);
  };
  const c10::SymIntArrayRef shape = each.weight.sym_sizes();
  check(each.weight, "a parameter", first.weight.scalar_type(), shape);
  check(each.grad, "a gradient", rule.wide_grad ? at::kFloat : first.weight.scalar_type(), shape);
  check(each.first, "a first moment", first.first.scalar_type(), shape);
  check(each.second, "a second moment", first.first.scalar_type(), shape);
  if (rule.moments == Moments::Fp8) {
    check(each.first_scales, "a first moment's scales", at::kByte, scales_shape(each.weight));
    check(each.second_scales, "a second moment's scales", at::kByte, scales_shape(each.weight));
  }
  if (rule.form == WeightForm::Remainder) check(each.extra, "a remainder", at::kShort, shape);
  if (rule.form == WeightForm::Master) check(each.extra, "a master copy", at::kFloat, shape);
}

std::array<Tensor*, 7> tensors_of(AdamTensors& each) {
  return {&each.grad,  &each.weight,       &each.first,        &each.second,
          &each.extra, &each.first_scales, &each.second_scales};
}

// Views of contiguous tensors. Rows are joined where that moves no block and no random bit.
AdamTensors as_matrices(const AdamRule& rule, AdamTensors each) {
  const int64_t cols = last_size(each.weight).expect_int();
  const bool joined = each.row_stride == static_cast<uint32_t>(cols) &&
                      (rule.moments != Moments::Fp8 || cols % kMomentBlock == 0);
  const int64_t rows = joined ? 1 : each.weight.numel() / cols;
  TORCH_CHECK_VALUE(rows * ceil_div(each.weight.numel() / rows, kMomentBlock) <= kMostBlocks,
                    "a parameter of shape ", each.weight.sizes(), " has over ", kMostBlocks,
                    " blocks of ", kMomentBlock);
  for (Tensor* tensor : tensors_of(each)) {
    if (tensor->defined()) *tensor = tensor->view({rows, -1});
  }
  return each;
}

// For one with other strides, such as a channels-last weight. Only its own copies are alive.
void step_in_copies(const Backend& backend, const AdamRule& rule, AdamTensors each) {
  AdamTensors copies = each;
  const auto from = tensors_of(copies);
  const auto to = tensors_of(each);
  for (Tensor* tensor : from) {
    if (tensor->defined()) *tensor = tensor->contiguous();
  }
  backend.adam_step(rule, {as_matrices(rule, copies)});
  for (size_t i = 0; i < from.size(); ++i) {
    if (to[i] != &each.grad && !to[i]->is_same(*from[i])) to[i]->copy_(*from[i]);
  }
}

void step_all(const AdamRule& rule, std::vector<AdamTensors>& parameters) {
  const at::Device device = parameters.front().weight.device();
  const c10::DeviceGuard guard(device);
  const at::AutoDispatchBelowADInplaceOrView cheap_views;
  const Backend& backend = backend_for(device);
  const auto is_dense = [](const Tensor* each) {
    return !each->defined() || each->is_contiguous();
  };
  std::vector<AdamTensors> dense, strided;
  for (AdamTensors& each : parameters) {
    if (each.weight.numel() == 0) continue;
    if (std::ranges::all_of(tensors_of(each), is_dense)) {
      dense.push_back(as_matrices(rule, std::move(each)));
    } else {
      strided.push_back(std::move(each));
    }
  }
  backend.adam_step(rule, dense);
  for (const AdamTensors& each : strided) step_in_copies(backend, rule, each);
}

// `numbers`, `origins` and `row_strides` say where each tensor lies in the model: see AdamTensor.
void adam_step_kernel(at::TensorList weights, at::TensorList grads, at::TensorList firsts,
                      at::TensorList seconds, at::TensorList first_scales,
                      at::TensorList second_scales, at::TensorList extras, at::IntArrayRef numbers,
                      at::IntArrayRef origins, at::IntArrayRef row_strides, int64_t step,
                      int64_t seed, double lr, double beta1, double beta2, double eps,
                      double weight_decay, bool decoupled, bool bias_correction, bool maximize) {
  const size_t count = weights.size();
  for (const size_t size : {grads.size(), firsts.size(), seconds.size(), numbers.size(),
                            origins.size(), row_strides.size()}) {
    TORCH_CHECK_VALUE(size == count, count, " parameters cannot share a list of ", size);
  }
  TORCH_CHECK_VALUE(step >= 1, "step must be at least 1, not ", step);
  if (count == 0) return;

  const auto correction = [&](double beta) {
    return bias_correction ? 1 - std::pow(beta, static_cast<double>(step)) : 1;
  };
  const AdamRule rule{.moments = moments_of(firsts[0]),
                      .form = form_of(weights[0], !extras.empty()),
                      .wide_grad = grads[0].scalar_type() == at::kFloat,
                      .grad_sign = maximize ? -1.0F : 1.0F,
                      .penalty = static_cast<float>(decoupled ? 0 : weight_decay),
                      .keep = static_cast<float>(decoupled ? 1 - lr * weight_decay : 1),
                      .first_rate = static_cast<float>(1 - beta1),
                      .second_rate = static_cast<float>(1 - beta2),
                      .beta2 = static_cast<float>(beta2),
                      .root_correction = static_cast<float>(1 / std::sqrt(correction(beta2))),
                      .eps = static_cast<float>(eps),
                      .step_size = static_cast<float>(lr / correction(beta1))};
  const auto check_count = [&](at::TensorList list, const char* what, bool wanted) {
    TORCH_CHECK_VALUE(list.size() == (wanted ? count : 0), "these parameters need ",
                      wanted ? count : 0, " ", what, ", not ", list.size());
  };
  check_count(first_scales, "first_scales", rule.moments == Moments::Fp8);
  check_count(second_scales, "second_scales", rule.moments == Moments::Fp8);
  check_count(extras, "extras", extra_size(rule.form) > 0);

  std::vector<AdamTensors> parameters;
  parameters.reserve(count);
  for (size_t i = 0; i < count; ++i) {
    const auto entry = [&](at::TensorList list) { return list.empty() ? Tensor() : list[i]; };
    parameters.push_back({weights[i], grads[i], firsts[i], seconds[i], entry(first_scales),
                          entry(second_scales), entry(extras), rounding_key(seed, step, numbers[i]),
                          static_cast<uint32_t>(origins[i]),
                          static_cast<uint32_t>(row_strides[i])});
    check_parameter(rule, parameters.back(), parameters.front());
  }
  if (!weights[0].is_meta()) step_all(rule, parameters);
}

// Calls `body(values, codes, scales)` on small matrices, which bounds its temporaries.
template <class Body>
void in_pieces(const Tensor& values, const Tensor& codes, const Tensor& scales, const Body& body) {
  if (values.is_meta() || values.numel() == 0) return;
  const auto matrix = [](const Tensor& tensor) { return tensor.reshape({-1, tensor.size(-1)}); };
  const std::array<Tensor, 3> whole = {matrix(values), matrix(codes), matrix(scales)};
  const int64_t width = std::min(round_up(values.size(-1), kMomentBlock), kConvertedAtOnce);
  const int64_t height = kConvertedAtOnce / width;
  for (int64_t row = 0; row < whole[0].size(0); row += height) {
    for (int64_t col = 0; col < whole[0].size(1); col += width) {
      const auto piece = [&](size_t which, int64_t step) {
        return whole[which].slice(0, row, row + height).slice(1, col / step, (col + width) / step);
      };
      body(piece(0, 1), piece(1, 1), piece(2, kMomentBlock));
    }
  }
}

// To the nearest code.
std::tuple<Tensor, Tensor> encode_moment_kernel(const Tensor& moment, bool second) {
  check_floating(moment, "a moment");
  const at::TensorOptions bytes = moment.options().dtype(at::kByte);
  Tensor all_codes = at::empty_symint(moment.sym_sizes(), bytes);
  Tensor all_scales = at::empty_symint(scales_shape(moment), bytes);
  in_pieces(moment, all_codes, all_scales,
            [&](const Tensor& values, const Tensor& codes, const Tensor& scales) {
              const Tensor half = at::full({}, int64_t{1} << 31, bytes.dtype(at::kLong));
              const auto made =
                  portable::encode_moment(values.to(at::kFloat).contiguous(), half, second);
              codes.copy_(std::get<0>(made));
              scales.copy_(std::get<1>(made));
            });
  return {all_codes, all_scales};
}

// BF16 holds every value exactly.
Tensor decode_moment_kernel(const Tensor& all_codes, const Tensor& all_scales, bool second) {
  check_dtype(all_codes, "a moment's codes", at::kByte);
  check_dtype(all_scales, "a moment's scales", at::kByte);
  check_shape(all_scales, "a moment's scales", scales_shape(all_codes), all_codes.device());
  Tensor moment = at::empty_symint(all_codes.sym_sizes(), all_codes.options().dtype(at::kBFloat16));
  in_pieces(moment, all_codes, all_scales,
            [&](const Tensor& values, const Tensor& codes, const Tensor& scales) {
              values.copy_(portable::decode_moment(codes, scales, second));
            });
  return moment;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(transformer_fp8, library) {
  define<adam_step_kernel>(
      library,
      "adam_step(Tensor(a!)[] weights, Tensor[] grads, Tensor(b!)[] firsts, Tensor(c!)[] seconds, "
      "Tensor(d!)[] first_scales, Tensor(e!)[] second_scales, Tensor(f!)[] extras, "
      "int[] numbers, int[] origins, int[] row_strides, int step, int seed, float lr, "
      "float beta1, float beta2, float eps, float weight_decay, bool decoupled=True, "
      "bool bias_correction=True, bool maximize=False) -> ()");
  define<encode_moment_kernel>(library,
                               "encode_moment(Tensor moment, bool second) -> (Tensor, Tensor)");
  define<decode_moment_kernel>(library,
                               "decode_moment(Tensor codes, Tensor scales, bool second) -> Tensor");
}

}  // namespace tfp8::ops
