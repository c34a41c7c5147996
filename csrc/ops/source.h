// A cast's source on its way through the dispatcher and down to a backend.
#pragma once

#include <array>

#include "ops/ops.h"

namespace tfp8::ops {

// The trailing arguments of every operator that takes a source.
constexpr const char* kSourceArguments =
    "int[] producer=[], Tensor? aux=None, Tensor? gain=None, Tensor? shift=None, Tensor? keep=None";

// `producer` is empty, or: kind, activation, gated, zero-centred gain.
std::array<int64_t, 4> producer_argument(const SourceTensors& source);

struct CheckedSource {
  SourceTensors tensors;
  c10::SymInt rows, cols;  // of the produced matrix

  CheckedSource(at::TensorList input, at::IntArrayRef producer, const OptionalTensor& aux,
                const OptionalTensor& gain, const OptionalTensor& shift,
                const OptionalTensor& keep);

  const Tensor& first() const { return tensors.parts.front(); }

  // Copies what a backend cannot read in place. The pointers live as long as this object.
  Source native();
};

}  // namespace tfp8::ops
