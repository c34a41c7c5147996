#include "layers/node_number.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/SequenceNumber.h>
#include <c10/core/AutogradState.h>
#include <c10/core/InferenceMode.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

namespace tfp8::layers {

std::optional<uint64_t> ordinary_node_number() {
  const bool in_backward = torch::autograd::get_current_graph_task_id() >= 0;
  // Function.forward turns forward-mode AD off, which no_grad does not.
  const bool in_function =
      !c10::AutogradState::get_tls_state().get_fw_grad_mode() && !c10::InferenceMode::is_enabled();
  const bool hooked =
      at::SavedTensorDefaultHooks::get_hooks(/*ignore_is_tracing=*/true).has_value();
  if (in_backward || in_function || hooked) return {};
  return at::sequence_number::peek();
}

}  // namespace tfp8::layers
