// Activations and their slopes, written once for a scalar (CUDA) and a vector (CPU).
#pragma once

#include "core/formats.h"

namespace tfp8 {

enum class Activation : int { Gelu, ExactGelu, QuickGelu, Silu, Relu, SquaredRelu, Sigmoid };

template <class V>
struct Activated {
  V value;
  V slope;
};

// Fused on a GPU, and by name: left to choose, nvcc could round two kernels' copies of a formula
// differently. So no product below feeds a plain sum.
template <class A, class B, class C>
TFP8_INLINE auto multiply_add(A a, B b, C c) {
#ifdef __CUDA_ARCH__
  return fmaf(a, b, c);
#else
  return a * b + c;
#endif
}

// Free on a GPU, where a comparison and a selection are not.
template <class V>
TFP8_INLINE V absolute(V x) {
#ifdef __CUDA_ARCH__
  return fabsf(x);
#else
  return x < V{} ? -x : x;
#endif
}

// x * sigmoid(z), where z is a function of x with derivative dz.
template <class Math, class V>
TFP8_INLINE Activated<V> self_gated(V x, V z, V dz) {
  const V gate = Math::reciprocal(1.0F + Math::exp(-z));
  return {x * gate, multiply_add(x * gate * (1.0F - gate), dz, gate)};
}

// `Math` supplies exp and reciprocal. Comparisons are arranged so that NaN passes through.
template <class Math, Activation kind, class V>
TFP8_INLINE Activated<V> activate(V x) {
  const V zero{};
  const V one = zero + 1.0F;
  if constexpr (kind == Activation::Gelu) {
    // (1 + tanh(u)) / 2 is sigmoid(2u).
    constexpr float kLinear = 1.5957691216F;
    constexpr float kCubic = kLinear * 0.044715F;
    return self_gated<Math>(x, x * multiply_add(kCubic * x, x, kLinear),
                            multiply_add(3 * kCubic * x, x, kLinear));
  } else if constexpr (kind == Activation::ExactGelu) {
    // The normal tail by Abramowitz and Stegun 26.2.17, good to 1e-7.
    const V density = 0.3989422804F * Math::exp(-0.5F * x * x);
    const V t = Math::reciprocal(multiply_add(0.2316419F, absolute(x), 1.0F));
    const V high = multiply_add(t, multiply_add(t, 1.330274429F, -1.821255978F), 1.781477937F);
    const V series = multiply_add(t, multiply_add(t, high, -0.356563782F), 0.319381530F);
    const V below = x < zero ? density * t * series : multiply_add(-(density * t), series, 1.0F);
    return {x * below, multiply_add(x, density, below)};
  } else if constexpr (kind == Activation::QuickGelu) {
    return self_gated<Math>(x, 1.702F * x, 1.702F * one);
  } else if constexpr (kind == Activation::Silu) {
    return self_gated<Math>(x, x, one);
  } else if constexpr (kind == Activation::Relu) {
    return {x <= zero ? zero : x, x <= zero ? zero : one};
  } else if constexpr (kind == Activation::SquaredRelu) {
    const V positive = x <= zero ? zero : x;
    return {positive * positive, 2.0F * positive};
  } else {
    const V gate = Math::reciprocal(1.0F + Math::exp(-x));
    return {gate, gate * (1.0F - gate)};
  }
}

// Calls `body.template operator()<kind>()`, so that the choice is made outside the inner loop.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Body>
TFP8_INLINE void with_activation(Activation kind, Body&& body) {
  switch (kind) {
    case Activation::Gelu:
      return body.template operator()<Activation::Gelu>();
    case Activation::ExactGelu:
      return body.template operator()<Activation::ExactGelu>();
    case Activation::QuickGelu:
      return body.template operator()<Activation::QuickGelu>();
    case Activation::Silu:
      return body.template operator()<Activation::Silu>();
    case Activation::Relu:
      return body.template operator()<Activation::Relu>();
    case Activation::SquaredRelu:
      return body.template operator()<Activation::SquaredRelu>();
    case Activation::Sigmoid:
      return body.template operator()<Activation::Sigmoid>();
  }
}

}  // namespace tfp8
