// Facts about the build and the device, and the choice of backend. Tensors go through operators.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <bit>
#include <map>

#include "attention/probe.h"
#include "attention/tiles.h"
#include "core/plan.h"
#include "core/tally.h"
#include "layers/node_number.h"
#include "ops/arguments.h"
#include "ops/selection.h"

#ifdef TFP8_CUDA
#include <cublasLt.h>
#endif

namespace py = pybind11;

namespace tfp8 {
namespace {

// A warning from C++ would otherwise go to stderr, where `warnings` can neither filter nor catch
// it.
void warn_in_python(const std::string& message) {
  const py::gil_scoped_acquire gil;
  if (PyErr_WarnEx(PyExc_RuntimeWarning, message.c_str(), 1) != 0) throw py::error_already_set();
}

py::dict build_facts() {
  py::dict facts;
  facts["compiler"] = __VERSION__;
#ifdef TFP8_CUDA
  facts["cuda_toolkit"] = TFP8_CUDA_VERSION;
  facts["cuda_architectures"] = TFP8_CUDA_ARCHITECTURES;
  facts["cublaslt"] = cublasLtGetVersion();
#endif
  return facts;
}

using Members = std::map<std::string, int>;

template <class Enum>
Members members(std::initializer_list<std::pair<const char*, Enum>> named) {
  Members all;
  for (const auto& [name, member] : named) all[name] = static_cast<int>(member);
  return all;
}

// The enums that Python mirrors, under its names for them, so that a test can compare the two.
std::map<std::string, Members> enums() {
  std::map<std::string, Members> all;
  all["Format"] = members<Format>({{"E4M3", Format::E4M3}, {"E5M2", Format::E5M2}});
  all["ScaleSource"] = members<ScaleSource>({{"MEASURED", ScaleSource::Measured},
                                             {"STORED", ScaleSource::Stored},
                                             {"GUARDED", ScaleSource::Guarded},
                                             {"HINTED", ScaleSource::Hinted}});
  all["Grain"] = members<Grain>({{"TENSOR", Grain::Tensor},
                                 {"ROW", Grain::Row},
                                 {"BLOCK", Grain::Block},
                                 {"TILE", Grain::Tile},
                                 {"MICRO", Grain::Micro}});
  all["Precision"] = members<Precision>({{"FP8", Precision::Fp8},
                                         {"FAST_FP8", Precision::FastFp8},
                                         {"HIGH", Precision::High},
                                         {"DEQUANTIZED", Precision::Dequantized}});
  all["Recording"] = members<Recording>({{"OFF", Recording::Off},
                                         {"TRAINING", Recording::Training},
                                         {"CALIBRATING", Recording::Calibrating}});
  all["Split"] = members<ops::Split>(
      {{"NONE", ops::Split::None}, {"COLUMN", ops::Split::Column}, {"ROW", ops::Split::Row}});
  all["Engine"] = members<attention::Engine>({{"CPU_FLASH", attention::Engine::CpuFlash},
                                              {"EFFICIENT", attention::Engine::Efficient},
                                              {"PRODUCTS", attention::Engine::Products}});
  all["Role"] =
      members<Role>({{"INPUT", kInput}, {"WEIGHT", kWeight}, {"GRAD_OUTPUT", kGradOutput}});
  all["ScaleField"] = members<ScaleField>(
      {{"SCALE_INV", kScaleInv}, {"SCALE", kScale}, {"AMAX", kAmax}, {"MARK", kMark}});
  all["TallyField"] = members<TallyField>({{"LARGEST", kLargest},
                                           {"LOWEST_SCALE", kLowestScale},
                                           {"ELEMENTS", kElements},
                                           {"CLIPPED", kClipped},
                                           {"UNDERFLOWED", kUnderflowed},
                                           {"NON_FINITE", kNonFinite},
                                           {"CASTS", kCasts},
                                           {"RECASTS", kRecasts}});
  all["Producer"] = members<Producer>({{"IDENTITY", Producer::Identity},
                                       {"NORM", Producer::Norm},
                                       {"ACTIVATION", Producer::Activation},
                                       {"ACTIVATION_GRAD", Producer::ActivationGrad},
                                       {"GATHER", Producer::Gather}});
  all["Activation"] = members<Activation>({{"GELU", Activation::Gelu},
                                           {"GELU_EXACT", Activation::ExactGelu},
                                           {"QGELU", Activation::QuickGelu},
                                           {"SILU", Activation::Silu},
                                           {"RELU", Activation::Relu},
                                           {"SRELU", Activation::SquaredRelu},
                                           {"SIGMOID", Activation::Sigmoid}});
  return all;
}

}  // namespace
}  // namespace tfp8

PYBIND11_MODULE(_C, module) {
  using namespace tfp8;
  ops::set_warning_handler(warn_in_python);
  module.def("build_facts", build_facts);
  module.def("enums", enums);
  module.def("ordinary_node_number", layers::ordinary_node_number);
  module.def("cpu_backend_names", ops::cpu_backend_names);
  module.def("backend_name",
             [](const std::string& device) { return ops::backend_name(c10::Device(device)); });
  module.def("flash_attention_works", [](const std::string& device) {
    return ops::flash_attention_works(c10::Device(device));
  });
  module.def("probe_flash_attention", [](const std::string& device) {
    return ops::probe_flash_attention(c10::Device(device));
  });
  module.def("efficient_attention_works", [](const std::string& device) {
    return ops::passes(ops::Borrowed::Efficient, attention::probe_efficient, c10::Device(device));
  });
  module.def("probe_efficient_attention", [](const std::string& device) {
    return attention::probe_efficient(c10::Device(device));
  });
  module.def("grouped_product_works", [](const std::string& device, int64_t experts) {
    return experts <= ops::kMostBorrowedGroups && ops::grouped_product_works(c10::Device(device));
  });
  module.def("probe_grouped_product", [](const std::string& device) {
    return ops::probe_grouped_product(c10::Device(device));
  });
  py::enum_<ops::Mode>(module, "Mode", py::module_local())
      .value("AUTO", ops::Mode::Auto)
      .value("PORTABLE", ops::Mode::Portable)
      .value("NATIVE", ops::Mode::Native);
  module.def("use_mode", ops::use_mode);
  module.def("use_cpu_backend", ops::use_cpu_backend);
  module.def("use_guest_backend", [](uintptr_t address, bool probe) {
    ops::use_guest_backend(std::bit_cast<const KernelBackend*>(address), probe);
  });
}
