// Runs an operator's CPU kernel on device tensors, after the checks that its CUDA kernel would make.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "noise.h"
#include "transfers.h"

namespace standin {

// For views and other operators that touch only a tensor's description.
inline void describe(const c10::OperatorHandle& op, c10::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

// One call: the device that it runs on, and the CPU tensor that stands for each argument.
class Call {
 public:
  enum Purpose { kPlain, kSparesOtherMemory, kBakesScalars };  // to run; to run in a capture; to be replayed

  Call(const c10::FunctionSchema& schema, Purpose purpose) : name_(schema.name()), purpose_(purpose) {}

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
      if (original.sizes() == alias.sizes()) continue;
      use(name_, original.resize_(alias.sizes()), true);
      on_host(original).copy_(alias);
    }
  }

  at::Tensor raise(const at::Tensor& result) const {
    if (!result.defined()) return result;
    if (is_noisy(name_)) add_noise(result);
    for (const auto& [original, alias] : aliases_) {
      if (alias.is_same(result)) return original;
    }
    auto copy = empty_strided(result.sizes(), result.strides(), result.scalar_type(), {}, device_, {});
    use(name_, copy, true);
    on_host(copy).copy_(result);
    return copy;
  }

 private:
  at::Tensor lower(const c10::Argument& argument, const at::Tensor& tensor) {
    if (!tensor.defined()) return tensor;
    const bool written = argument.alias_info() && argument.alias_info()->isWrite();
    const bool indexes = argument.name() == "indices" && (name_ == "aten::index" || name_ == "aten::_index_put_impl_");
    waits_for_indices_ |= indexes && (tensor.is_cpu() || tensor.scalar_type() == c10::kBool);
    if (tensor.is_cpu() && (indexes || (tensor.dim() == 0 && !written)))
      return purpose_ == kBakesScalars ? baked(tensor) : tensor;

    if (!device_ && tensor.is_cuda()) device_ = tensor.device();
    TORCH_CHECK(tensor.device() == device_, "Expected all tensors to be on the same device, but ", name_,
                " got `", argument.name(), "` on ", tensor.device());
    if (purpose_ != kBakesScalars) use(name_, tensor, written);
    for (auto& [original, alias] : aliases_) {
      if (original.is_same(tensor)) return written ? alias = spared(tensor, alias) : alias;
    }
    const bool may_grow = written && tensor.numel() == 0;
    auto alias = may_grow ? at::Tensor(at::detail::empty_cpu(tensor.sizes(), tensor.scalar_type())) : on_host(tensor);
    return aliases_.emplace_back(tensor, written ? spared(tensor, alias) : alias).second;
  }

  at::Tensor spared(const at::Tensor& tensor, const at::Tensor& alias) const {
    return purpose_ == kSparesOtherMemory && !Graph::open->may_write(tensor) ? alias.clone() : alias;
  }

  // A number on the host is an argument of the kernel.
  static at::Tensor baked(const at::Tensor& number) {
    auto copy = number.clone();
    copy.unsafeGetTensorImpl()->set_wrapped_number(number.unsafeGetTensorImpl()->is_wrapped_number());
    return copy;
  }

  const std::string& name_;
  Purpose purpose_;
  std::optional<c10::Device> device_;
  std::vector<std::pair<at::Tensor, at::Tensor>> aliases_;
  bool waits_for_indices_ = false;
};

// The tensors in some arguments or results.
inline std::vector<at::Tensor> tensors_in(c10::ArrayRef<c10::IValue> values) {
  std::vector<at::Tensor> found;
  for (const auto& value : values) {
    if (value.isTensor()) found.push_back(value.toTensor());
    if (value.isList()) std::ranges::copy(tensors_in(value.toListRef()), std::back_inserter(found));
  }
  return found;
}

// Adds a call to the open graph. A replay computes on the same addresses, and writes where the results are now.
inline void record(const c10::OperatorHandle& op, c10::Stack arguments, c10::ArrayRef<c10::IValue> results) {
  const auto& schema = op.schema();
  Call call(schema, Call::kBakesScalars);
  auto places = tensors_in(results);
  for (const auto& tensors : {tensors_in(arguments), places}) {
    for (const auto& tensor : tensors) {
      if (tensor.defined()) Graph::open->touch(*tensor.storage().unsafeGetStorageImpl());
    }
  }
  for (size_t index = 0; index < arguments.size(); ++index) call.lower(schema.arguments()[index], arguments[index]);
  for (auto& place : places) {
    if (!place.defined()) continue;
    Graph::open->may_write(place);
    place = on_host(place);
  }
  Graph::open->add(schema.name(), current_stream(), [op, arguments, places] {
    auto stack = arguments;
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
    auto place = places.begin();
    for (const auto& result : tensors_in(stack)) {
      if (result.defined() && is_noisy(op.schema().name())) add_noise(result);
      if (result.defined() && result.data_ptr() != place->data_ptr()) place->copy_(result);
      ++place;
    }
  });
}

inline void compute(const c10::OperatorHandle& op, c10::Stack* stack) {
  const auto& schema = op.schema();
  const bool captured = capturing();
  Call call(schema, captured ? Call::kSparesOtherMemory : Call::kPlain);
  auto argument = stack->end() - schema.arguments().size();
  auto given = captured ? c10::Stack(argument, stack->end()) : c10::Stack();
  for (const auto& declared : schema.arguments()) call.lower(declared, *argument++);
  if (call.synchronises()) {
    synchronise(schema.name());
  } else if (!captured) {
    counts.add("launch", schema.name());
  }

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
  if (captured) record(op, std::move(given), torch::jit::last(*stack, schema.returns().size()));
}

}  // namespace standin
