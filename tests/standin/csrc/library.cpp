// Fills the CUDA dispatch key, which a CPU build of PyTorch leaves vacant. library.py calls the C functions.
#include <ATen/detail/CUDAHooksInterface.h>
#include <torch/library.h>

#include "operators.h"

namespace at {

// PyTorch looks its hooks up by this name, once, while it is imported.
struct CUDAHooks : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return c10::impl::kFakeGuardImplMaxDevices; }
  DeviceIndex getCurrentDevice() const override { return standin::current_device().index(); }
  Device getDeviceFromPtr(void*) const override { return standin::current_device(); }
  Allocator* getPinnedMemoryAllocator() const override { return &standin::pinned_memory; }
  bool isPinnedPtr(const void* data) const override { return standin::PinnedMemory::holds(data); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at

namespace standin {

C10_REGISTER_GUARD_IMPL(CUDA, Guard);

static bool only_describes(const c10::FunctionSchema& schema) {
  static const std::set<std::string> names{"aten::is_set_to", "aten::resize_", "aten::set_"};
  const auto* alias = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  return (alias && !alias->isWrite()) || names.count(schema.name());
}

extern "C" {

// Gives a CUDA kernel to each operator that has a CPU kernel and no CUDA one yet.
void standin_register_kernels() {
  c10::SetAllocator(c10::kCUDA, &device_memory);
  auto& aten = *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  aten.impl("empty.memory_format", empty);
  aten.impl("empty_strided", empty_strided);
  aten.impl("copy_", copy_);
  for (const auto& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findOp(name);
    if (name.getNamespace() != "aten" || !op->hasSchema()) continue;
    if (!op->hasKernelForDispatchKey(c10::DispatchKey::CPU) || op->hasKernelForDispatchKey(c10::DispatchKey::CUDA))
      continue;
    aten.impl(toString(name).c_str(), only_describes(op->schema())
                                          ? torch::CppFunction::makeFromBoxedFunction<&describe>()
                                          : torch::CppFunction::makeFromBoxedFunction<&compute>());
  }
}

int standin_device() { return Guard::getDeviceIndex(); }
void standin_set_device(int index) { Guard::setDeviceIndex(index); }

int64_t standin_live_bytes() { return live_bytes; }
int64_t standin_peak_bytes() { return peak_bytes; }
void standin_reset_peak() { peak_bytes = live_bytes.load(); }

void standin_count(const char* kind, const char* name, int64_t amount) { counts.add(kind, name, amount); }

const char* standin_counts() {
  thread_local std::string table;
  return (table = counts.table()).c_str();
}
}

}  // namespace standin
