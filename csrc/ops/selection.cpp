#include "ops/selection.h"

#include <ATen/Parallel.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/csrc/utils/torch_dispatch_mode.h>

#include <array>
#include <atomic>
#include <map>
#include <mutex>
#include <set>

#include "backends/adaptor.h"
#include "backends/cpu/backend.h"
#include "backends/portable/portable.h"

#if !defined(_OPENMP) && AT_PARALLEL_OPENMP
#error "at::parallel_for is inlined here: without OpenMP it would silently use one thread"
#endif

namespace tfp8::ops {
namespace {

constexpr int kMostCards = 128;
enum class Verdict { Unknown, Passed, Failed };

std::atomic<Mode> current_mode = Mode::Auto;
std::atomic<bool> guest_failed = false;
// If the CPU stands in for a card, the tests supply PyTorch's GPU operators too.
std::atomic<bool> guest_is_card = false;
// For each Borrowed: the cards', and last the guest's.
std::array<std::array<std::atomic<Verdict>, kMostCards + 1>, 4> borrowed_verdicts;
std::atomic<const Backend*> chosen_for_cpu = nullptr;
std::atomic<void (*)(const std::string&)> warning_handler = nullptr;
thread_local const Backend* under_probe = nullptr;

std::mutex warned_mutex;
std::set<std::string> warned;

std::mutex barred_mutex;
std::map<std::pair<const Backend*, Grain>, std::string> barred;

const std::vector<std::unique_ptr<Backend>>& cpu_backends() {
  static const auto backends = [] {
    const cpu::Threads threads{
        at::get_num_threads,
        [](int64_t size, int64_t grain, const std::function<void(int64_t, int64_t)>& body) {
          at::parallel_for(0, size, grain, body);
        }};
    std::vector<std::unique_ptr<Backend>> all;
    for (const cpu::Kernels* kernels : cpu::supported_kernels()) {
      all.push_back(adapt(cpu::make_backend(*kernels, threads)));
    }
    return all;
  }();
  return backends;
}

// Kept for good, since another thread may still be running on an earlier guest.
const Backend& guest_backend(const KernelBackend* kernels) {
  static std::mutex mutex;
  static std::map<const KernelBackend*, std::unique_ptr<Backend>> guests;
  const std::lock_guard lock(mutex);
  std::unique_ptr<Backend>& guest = guests[kernels];
  if (!guest) guest = adapt({kernels, [](const KernelBackend* /*owned_by_its_library*/) {}});
  return *guest;
}

// Returns a warning if the backend must not be used.
std::string objection_to(const Backend& backend, c10::Device device) {
  under_probe = &backend;
  std::string fault;
  try {
    fault = probe(device);
  } catch (const c10::OutOfMemoryError&) {
    // Says nothing about the kernels: probe again next time.
    under_probe = nullptr;
    throw;
  } catch (const std::exception& error) {
    fault = error.what();
  }
  under_probe = nullptr;
  if (fault.empty()) return fault;
  return "THE " + backend.name() + " KERNELS FAILED THEIR SELF-TEST on " + device.str() + ": " +
         fault +
         ". Using the portable backend, which is correct but much slower. Run `transformer-fp8 "
         "check` for details";
}

#ifdef TFP8_CUDA
const Backend& cuda_backend_for(c10::Device device) {
  struct Card {
    std::once_flag made;
    std::unique_ptr<Backend> backend;
    std::atomic<Verdict> verdict;
  };
  static std::array<Card, kMostCards> cards;
  Card& card = cards.at(device.index());
  std::call_once(card.made, [&] { card.backend = adapt(make_cuda_backend(device.index())); });

  // Two threads may both probe, which is harmless. A lock held over a warning could deadlock.
  if (card.verdict == Verdict::Unknown) {
    const c10::DeviceGuard guard(device);
    if (is_capturing_cuda_graph()) return *card.backend;
    const std::string objection = objection_to(*card.backend, device);
    card.verdict = objection.empty() ? Verdict::Passed : Verdict::Failed;
    if (!objection.empty()) warn_once(objection);
  }
  return card.verdict == Verdict::Passed || current_mode == Mode::Native ? *card.backend
                                                                         : portable::backend();
}
#endif

std::string fault_of(Probe probe, c10::Device device) {
  // The first use may be inside autocast, a trace, a transform or a checkpoint that counts
  // operators. None of them must see this. A kernel written in Python, as FlashAttention 3
  // installs, looks for dispatch modes whatever the keys say.
  const torch::torch_dispatch_mode::StashTorchDispatchStackGuard no_modes;
  const c10::impl::ForceDispatchKeyGuard plain(
      c10::default_included_set, c10::default_excluded_set | c10::autograd_dispatch_keyset);
  try {
    return probe(device);
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const std::exception& error) {
    const std::string message = error.what();
    return message.substr(0, message.find('\n'));
  }
}

// Its name, and the start of a sentence about who does without it.
std::pair<const char*, const char*> words_for(Borrowed kernel) {
  switch (kernel) {
    case Borrowed::Flash:
      return {"FLASH ATTENTION", "Attention takes"};
    case Borrowed::Efficient:
      return {"MEMORY-EFFICIENT ATTENTION", "Attention takes"};
    case Borrowed::Grouped:
      return {"GROUPED PRODUCT", "Experts take"};
    case Borrowed::Mixed:
      return {"ADDMM WITH OUT_DTYPE", "The fused loss takes"};
  }
  TORCH_INTERNAL_ASSERT(false);
}

}  // namespace

const Backend& backend_for(c10::Device device) {
  if (under_probe != nullptr) return *under_probe;
  if (current_mode == Mode::Portable) return portable::backend();
  if (device.is_cpu()) {
    if (guest_failed && current_mode != Mode::Native) return portable::backend();
    const Backend* chosen = chosen_for_cpu;
    return chosen != nullptr ? *chosen : *cpu_backends().front();
  }
#ifdef TFP8_CUDA
  if (device.is_cuda()) return cuda_backend_for(device);
#endif
  warn_once("this build has no kernels for " + c10::DeviceTypeName(device.type(), true) +
            " devices, so the slower portable backend runs" +
            (device.is_cuda() ? ". Install the CUDA Toolkit (nvcc) and rebuild" : ""));
  return portable::backend();
}

const Backend& backend_for(c10::Device device, c10::ScalarType dtype) {
  return dtype == c10::kDouble ? portable::backend() : backend_for(device);
}

std::string backend_name(c10::Device device) { return backend_for(device).name(); }

bool is_card(c10::Device device) { return device.is_cuda() || (device.is_cpu() && guest_is_card); }

// Apart from our own kernels' verdict: attention needs neither them nor a build that has them.
bool passes(Borrowed kernel, Probe probe, c10::Device device) {
  if (!is_card(device) || current_mode == Mode::Native) return true;
  // A fake tensor may name a card that this machine lacks.
  if (device.is_cuda() && device.index() >= at::detail::getCUDAHooks().deviceCount()) return true;
  auto& verdicts = borrowed_verdicts.at(static_cast<size_t>(kernel));
  std::atomic<Verdict>& verdict = device.is_cpu() ? verdicts.back() : verdicts.at(device.index());
  if (verdict != Verdict::Unknown) return verdict == Verdict::Passed;

  const c10::DeviceGuard guard(device);
#ifdef TFP8_CUDA
  if (device.is_cuda() && is_capturing_cuda_graph()) return true;
#endif
  const std::string fault = fault_of(probe, device);
  verdict = fault.empty() ? Verdict::Passed : Verdict::Failed;
  if (fault.empty()) return true;
  const auto [name, user] = words_for(kernel);
  warn_once(c10::str("PYTORCH'S ", name, " FAILED ITS SELF-TEST on ", device, ": ", fault, ". ",
                     user,
                     " another route, which is correct but slower. Run "
                     "`transformer-fp8 check` for details"));
  return false;
}

bool flash_attention_works(c10::Device device) {
  return is_card(device) && current_mode != Mode::Portable &&
         passes(Borrowed::Flash, probe_flash_attention, device);
}

bool grouped_product_works(c10::Device device) {
  if (!is_card(device)) return false;
  // A fake tensor may name a card that this machine lacks.
  if (device.is_cuda() && device.index() >= at::detail::getCUDAHooks().deviceCount()) return false;
  return backend_for(device).grouping() == Grouping::Borrowed &&
         passes(Borrowed::Grouped, probe_grouped_product, device);
}

std::vector<std::string> cpu_backend_names() {
  std::vector<std::string> names;
  for (const auto& backend : cpu_backends()) names.push_back(backend->name());
  return names;
}

void use_mode(Mode mode) { current_mode = mode; }

void use_cpu_backend(const std::string& name) {
  const Backend* found = nullptr;
  for (const auto& backend : cpu_backends()) {
    if (backend->name() == name) found = backend.get();
  }
  TORCH_CHECK_VALUE(found != nullptr, "no backend named '", name, "' can run here");
  guest_failed = false;
  guest_is_card = false;
  chosen_for_cpu = found;
}

void use_guest_backend(const KernelBackend* kernels, bool probe) {
  const Backend& backend = guest_backend(kernels);
  std::string objection;
  {
    // An earlier guest may have lived at the same address.
    const std::lock_guard lock(barred_mutex);
    std::erase_if(barred, [&](const auto& entry) { return entry.first.first == &backend; });
  }
  if (probe) {
    // A new device has been told nothing yet.
    {
      const std::lock_guard lock(warned_mutex);
      warned.clear();
    }
    objection = objection_to(backend, c10::kCPU);
  }
  guest_failed = !objection.empty();
  guest_is_card = backend.name().starts_with("host-cuda");
  for (auto& verdicts : borrowed_verdicts)
    verdicts.back() = probe ? Verdict::Unknown : Verdict::Passed;
  chosen_for_cpu = &backend;
  if (!objection.empty()) warn_once(objection);
}

void bar_product(Grain grain, const std::string& fault) {
  const std::lock_guard lock(barred_mutex);
  barred[{under_probe, grain}] =
      "THE " + under_probe->name() + " PRODUCT FAILED ITS SELF-TEST: " + fault +
      ". With these scales FP8 values are multiplied as BF16, which is correct but slower. Run "
      "`transformer-fp8 check` for details";
}

Declined barred_product(const Backend& backend, Grain grain) {
  if (grain == Grain::Tensor || current_mode == Mode::Native) return {};
  const std::lock_guard lock(barred_mutex);
  // Tiles are only ever multiplied by blocks.
  const auto found = barred.find({&backend, grain == Grain::Tile ? Grain::Block : grain});
  return found == barred.end() ? Declined{} : Declined{true, found->second};
}

void warn_once(const std::string& message) {
  // The first real call will say it, where a warning turned into an error cannot fail the probe.
  if (under_probe != nullptr) return;
  {
    const std::lock_guard lock(warned_mutex);
    if (!warned.insert(message).second) return;
  }
  if (auto* handler = warning_handler.load()) handler("transformer_fp8: " + message + ".");
}

void set_warning_handler(void (*handler)(const std::string&)) { warning_handler = handler; }

}  // namespace tfp8::ops
