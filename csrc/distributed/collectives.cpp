#include "distributed/collectives.h"

#include <ATen/TensorSubclassLikeUtils.h>

#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

namespace tfp8::distributed {
namespace {

// Boxed, since releases of torch differ in these operators' types and trailing arguments.
Tensor call(const char* name, torch::jit::Stack stack) {
  const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
  const std::vector<c10::Argument>& arguments = op.schema().arguments();
  while (stack.size() < arguments.size()) {
    stack.push_back(arguments[stack.size()].default_value().value_or(c10::IValue()));
  }
  op.callBoxed(stack);
  return stack[0].toTensor();
}

// In place saves a copy, but only the other form can be traced.
Pending all_reduce(const Tensor& scratch, const char* reduction, const std::string& group) {
  const char* name = at::isTensorSubclassLike(scratch) ? "_c10d_functional::all_reduce"
                                                       : "_c10d_functional::all_reduce_";
  return Pending(call(name, {scratch.contiguous(), reduction, group}));
}

}  // namespace

Tensor Pending::wait() const {
  return result_.defined() ? call("_c10d_functional::wait_tensor", {result_}) : result_;
}

Group Group::named(std::string_view name) {
  const auto group = c10d::resolve_process_group(std::string(name));
  return {std::string(name), group->getSize(), group->getRank()};
}

Pending Group::sum(const Tensor& scratch) const { return all_reduce(scratch, "sum", name); }

Pending Group::max(const Tensor& scratch) const { return all_reduce(scratch, "max", name); }

Pending Group::gather(const Tensor& part) const {
  return Pending(call("_c10d_functional::all_gather_into_tensor", {part.contiguous(), size, name}));
}

Pending Group::sum_and_scatter(const Tensor& whole) const {
  return Pending(
      call("_c10d_functional::reduce_scatter_tensor", {whole.contiguous(), "sum", size, name}));
}

Pending Group::all_to_all(const Tensor& parts) const {
  const std::vector<int64_t> one_each(size, 1);
  return Pending(
      call("_c10d_functional::all_to_all_single", {parts.contiguous(), one_each, one_each, name}));
}

}  // namespace tfp8::distributed
