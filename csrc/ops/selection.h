// Which backend serves a device.
#pragma once

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>

#include <memory>
#include <string>
#include <vector>

#include "core/kernel_backend.h"

namespace tfp8 {
class Backend;
}

namespace tfp8::ops {

const Backend& backend_for(c10::Device device);

// The same, but portable for a dtype that only it can serve.
const Backend& backend_for(c10::Device device, c10::ScalarType dtype);

std::string backend_name(c10::Device device);

// For `check` and the tests. Native runs a device's own kernels even if they failed the probe.
enum class Mode { Auto, Portable, Native };
void use_mode(Mode mode);

// The paths that this CPU can run, fastest first.
std::vector<std::string> cpu_backend_names();
void use_cpu_backend(const std::string& name);
// Serves CPU tensors with a backend from another library, such as the CUDA sources on the host.
void use_guest_backend(const KernelBackend* kernels, bool probe);

// Says each distinct thing once.
void warn_once(const std::string& message);
void set_warning_handler(void (*handler)(const std::string&));

// Runs the current backend on small integers, whose sums every card gets exactly. Returns what went
// wrong, or nothing.
std::string probe(c10::Device device);

// For the probe: its backend multiplies wrongly with such scales, though it may serve for the rest.
void bar_product(Grain grain, const std::string& fault);
// Declines if the probe barred that product.
Declined barred_product(const Backend& backend, Grain grain);

// A GPU, or the CPU while it stands in for one in the tests.
bool is_card(c10::Device device);

// PyTorch's operators that only a GPU has. We assume more than their schemas say.
enum class Borrowed { Flash, Efficient, Grouped, Mixed };
// Compares operators with float64 on a little data. Returns what went wrong, or nothing.
using Probe = std::string (*)(c10::Device);
// False on a card where the probe fails. The first call for a card runs it, and warns if so.
bool passes(Borrowed kernel, Probe probe, c10::Device device);

// False off a card too.
bool flash_attention_works(c10::Device device);
std::string probe_flash_attention(c10::Device device);

// PyTorch prepares each group in one thread of a single block.
constexpr int64_t kMostBorrowedGroups = 1023;
// Whether experts can leave the sizes of their groups on this device.
bool grouped_product_works(c10::Device device);
std::string probe_grouped_product(c10::Device device);

#ifdef TFP8_CUDA
std::unique_ptr<KernelBackend> make_cuda_backend(int device);
bool is_capturing_cuda_graph();
#endif

}  // namespace tfp8::ops
