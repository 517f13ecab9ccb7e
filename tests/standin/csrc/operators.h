// Runs an operator's CPU kernel on device tensors, after the checks that its CUDA kernel would make.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "counts.h"
#include "memory.h"
#include "noise.h"

namespace standin {

inline at::Tensor& copy_(at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  if (to.is_cuda() && from.is_cuda()) {
    counts.add("launch", "aten::copy_");
  } else if (to.numel()) {
    counts.add(non_blocking ? "transfer" : "sync", to.is_cuda() ? "host to device" : "device to host");
  }
  on_host(to).copy_(on_host(from));
  return to;
}

// For views and other operators that touch only a tensor's description.
inline void describe(const c10::OperatorHandle& op, c10::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

// One call: the device that it runs on, and the CPU tensor that stands for each argument.
class Call {
 public:
  explicit Call(const c10::FunctionSchema& schema) : name_(schema.name()) {}

  void lower(const c10::Argument& argument, c10::IValue& value) {
    if (value.isTensor()) {
      value = lower(argument, value.toTensor());
    } else if (value.isDevice()) {
      device_ = value.toDevice();
      value = c10::Device(c10::kCPU);
    } else if (value.isGenerator()) {
      TORCH_CHECK(false, "Expected a 'cuda' device type for generator but found 'cpu'");
    } else if (value.isList()) {
      auto list = value.toList().copy();
      for (size_t index = 0; index < list.size(); ++index) {
        if (list.get(index).isTensor()) list.set(index, lower(argument, list.get(index).toTensor()));
      }
      value = list;
    }
  }

  // The host must wait where a value, or the size of a result, depends on the device's data.
  bool synchronises() const {
    static const std::set<std::string> names{"aten::_local_scalar_dense", "aten::_unique2", "aten::bincount",
                                             "aten::equal", "aten::masked_select", "aten::nonzero",
                                             "aten::repeat_interleave", "aten::unique_consecutive"};
    return waits_for_indices_ || names.count(name_);
  }

  // An `out=` tensor that the kernel had to resize.
  void adopt_resized() {
    for (auto& [original, alias] : aliases_) {
      if (original.sizes() != alias.sizes()) on_host(original.resize_(alias.sizes())).copy_(alias);
    }
  }

  at::Tensor raise(const at::Tensor& result) const {
    if (!result.defined()) return result;
    if (is_noisy(name_)) add_noise(result);
    for (const auto& [original, alias] : aliases_) {
      if (alias.is_same(result)) return original;
    }
    auto copy = empty_strided(result.sizes(), result.strides(), result.scalar_type(), {}, device_, {});
    on_host(copy).copy_(result);
    return copy;
  }

 private:
  at::Tensor lower(const c10::Argument& argument, const at::Tensor& tensor) {
    if (!tensor.defined()) return tensor;
    const bool written = argument.alias_info() && argument.alias_info()->isWrite();
    const bool indexes = argument.name() == "indices" && (name_ == "aten::index" || name_ == "aten::_index_put_impl_");
    waits_for_indices_ |= indexes && (tensor.is_cpu() || tensor.scalar_type() == c10::kBool);
    if (tensor.is_cpu() && (indexes || (tensor.dim() == 0 && !written))) return tensor;

    if (!device_ && tensor.is_cuda()) device_ = tensor.device();
    TORCH_CHECK(tensor.device() == device_, "Expected all tensors to be on the same device, but ", name_,
                " got `", argument.name(), "` on ", tensor.device());
    for (const auto& [original, alias] : aliases_) {
      if (original.is_same(tensor)) return alias;
    }
    const bool may_grow = written && tensor.numel() == 0;
    auto alias = may_grow ? at::Tensor(at::detail::empty_cpu(tensor.sizes(), tensor.scalar_type())) : on_host(tensor);
    return aliases_.emplace_back(tensor, alias).second;
  }

  const std::string& name_;
  std::optional<c10::Device> device_;
  std::vector<std::pair<at::Tensor, at::Tensor>> aliases_;
  bool waits_for_indices_ = false;
};

inline void compute(const c10::OperatorHandle& op, c10::Stack* stack) {
  const auto& schema = op.schema();
  Call call(schema);
  auto argument = stack->end() - schema.arguments().size();
  for (const auto& declared : schema.arguments()) call.lower(declared, *argument++);
  counts.add(call.synchronises() ? "sync" : "launch", schema.name());

  const c10::impl::ExcludeDispatchKeyGuard below_autograd(c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);

  call.adopt_resized();
  for (auto result = stack->end() - schema.returns().size(); result != stack->end(); ++result) {
    if (result->isTensor()) {
      *result = call.raise(result->toTensor());
    } else if (result->isTensorList()) {
      auto tensors = result->toTensorVector();
      for (auto& tensor : tensors) tensor = call.raise(tensor);
      *result = tensors;
    }
  }
}

}  // namespace standin
