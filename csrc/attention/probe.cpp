#include "attention/probe.h"

#include <ATen/CPUGeneratorImpl.h>

#include "attention/engines.h"

namespace tfp8::attention {
namespace {

// Neither count is a multiple of what the kernel pads to.
constexpr int64_t kQueries = 37, kKeys = 45;

struct Case {
  const char* name;
  at::ScalarType dtype;
  bool causal;  // by the kernel's own mode; otherwise a window with a bias
};

// Room for eight roundings to BF16 of the largest value. NaN fails.
bool is_near(const Tensor& actual, const Tensor& expected) {
  return actual.sizes() == expected.sizes() &&
         ((actual.cpu() - expected).abs() <= expected.abs().max() / 32).all().item<bool>();
}

const char* wrong_part(const Case& test, c10::Device device) {
  // Eighths, which are exact in 16 bits. The user's generator is left alone.
  const at::Generator generator = at::detail::createCPUGenerator(0);
  const auto eighths = [&](at::IntArrayRef shape) {
    return at::randint(-8, 9, shape, generator, at::kDouble) / 8;
  };
  const auto heads = [&](int64_t tokens, int64_t count) {
    return eighths({2, tokens, count, 16}).transpose(1, 2);
  };
  const Tensor past = at::ones({1, 1, kQueries, kKeys}, at::kBool).tril();
  const Tensor addend =
      test.causal ? at::where(past, 0, -kInfinity).to(at::kDouble)
                  : at::where(past.triu(-3), eighths({1, 4, kQueries, kKeys}), -kInfinity);
  const TileInputs exact{.query = heads(kQueries, 4),
                         .key = heads(kKeys, 2),
                         .value = heads(kKeys, 2),
                         .addend = addend,
                         .biased = false,
                         .causal = false,
                         .scale = 0.5,
                         .survivors = {},
                         .boost = 1};
  const Tensor grad = heads(kQueries, 4);

  const auto on_device = [&](const Tensor& tensor) { return tensor.to(device, test.dtype); };
  TileInputs narrow = exact;
  for (Tensor* each : {&narrow.query, &narrow.key, &narrow.value}) *each = on_device(*each);
  narrow.addend = test.causal ? Tensor() : on_device(addend);
  narrow.causal = test.causal;

  const Attended expected = attend_tile(Engine::Products, exact);
  const Attended actual = attend_tile(Engine::Efficient, narrow);
  if (!is_near(actual.out, expected.out)) return "output";
  if (!is_near(actual.lse, expected.lse)) return "log-sum-exp";
  const TileGradients wanted = tile_gradients(Engine::Products, exact, grad, expected);
  const TileGradients found = tile_gradients(Engine::Efficient, narrow, on_device(grad), actual);
  const bool right = is_near(found.query, wanted.query) && is_near(found.key, wanted.key) &&
                     is_near(found.value, wanted.value);
  return right ? nullptr : "gradient";
}

}  // namespace

std::string probe_efficient(c10::Device device) {
  for (const Case& test :
       {Case{"a causal mask", at::kHalf, true}, Case{"a bias in BF16", at::kBFloat16, false},
        Case{"a bias in FP32", at::kFloat, false}}) {
    if (const char* part = wrong_part(test, device)) {
      return c10::str("with ", test.name, ", its ", part, " was wrong");
    }
  }
  return "";
}

}  // namespace tfp8::attention
