// Facts about the build and the device, and the choice of backend. Tensors go through operators.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <bit>

#include "ops/selection.h"

#ifdef TFP8_CUDA
#include <cublasLt.h>
#endif

namespace py = pybind11;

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

}  // namespace

PYBIND11_MODULE(_C, module) {
  using namespace tfp8;
  ops::set_warning_handler(warn_in_python);
  module.def("build_facts", build_facts);
  module.def("cpu_backend_names", ops::cpu_backend_names);
  module.def("backend_name", [](const std::string& device) {
    const Backend* backend = ops::backend_for(c10::Device(device));
    return backend == nullptr ? "portable" : backend->name();
  });
  py::enum_<ops::Mode>(module, "Mode", py::module_local())
      .value("AUTO", ops::Mode::Auto)
      .value("PORTABLE", ops::Mode::Portable)
      .value("NATIVE", ops::Mode::Native);
  module.def("use_mode", ops::use_mode);
  module.def("use_cpu_backend", ops::use_cpu_backend);
  module.def("use_guest_backend", [](uintptr_t address, bool probe) {
    ops::use_guest_backend(std::bit_cast<const Backend*>(address), probe);
  });
}
