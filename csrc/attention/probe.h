// The self-test of PyTorch's memory-efficient attention operators, as the blocks call them.
#pragma once

#include <c10/core/Device.h>

#include <string>

namespace tfp8::attention {

// Returns what went wrong, or nothing.
std::string probe_efficient(c10::Device device);

}  // namespace tfp8::attention
