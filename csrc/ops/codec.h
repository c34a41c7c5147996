// The wire format. Operators take `int[]` and `Tensor[]`, which trace well, and only the codec
// knows the order of their entries.
#pragma once

#include <array>

#include "ops/arguments.h"

namespace tfp8::ops {

Format decode_format(int64_t code);
Grain decode_grain(int64_t code);
Activation decode_activation(int64_t code);
int decode_margin(int64_t margin);

// A `rule` is a CastSpec without its grain.
using RuleFields = std::array<int64_t, 4>;
RuleFields encode_rule(const CastSpec& spec);
CastSpec decode_rule(at::IntArrayRef rule, Grain grain);

// A `producer` is a source without its tensors. Entries that are left off the end are zero.
using ProducerFields = std::array<int64_t, 6>;
ProducerFields encode_producer(const SourceTensors& source);
SourceTensors decode_producer(at::IntArrayRef fields);

Plan decode_plan(at::IntArrayRef plan);
bool can_share_input(at::IntArrayRef plan, at::IntArrayRef other);
ProductState decode_state(at::TensorList state, const Plan& plan);
Weights decode_weights(at::TensorList weight, at::TensorList weight_cast, const Plan& plan);

// Empty on one rank.
std::optional<ParallelArguments> decode_parallel(std::optional<std::string_view> group,
                                                 at::IntArrayRef fields);

std::vector<Tensor> encode_routing(const Routing& routing);
Routing decode_routing(at::TensorList tensors);

// The lists of the `layer` operator. The result points into them.
std::vector<StepArguments> decode_steps(at::IntArrayRef fields, at::ArrayRef<double> numbers,
                                        at::TensorList tensors, at::TensorList state);

}  // namespace tfp8::ops
