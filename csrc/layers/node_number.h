// Where a thread stands in autograd. Asked from Python, this takes four calls for every layer.
#pragma once

#include <cstdint>
#include <optional>

namespace tfp8::layers {

// The number of this thread's next autograd node. Empty in a backward pass, in the forward of an
// autograd.Function and under saved_tensors_hooks, which is where recomputation has a part.
std::optional<uint64_t> ordinary_node_number();

}  // namespace tfp8::layers
