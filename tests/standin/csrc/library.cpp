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
  bool isPinnedPtr(const void* data) const override { return standin::PinnedMemory::range_at(data).has_value(); }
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

static const char* error_of(const std::function<void()>& action) {
  thread_local std::string message;
  try {
    action();
  } catch (const c10::Error& error) {
    return (message = error.msg()).c_str();
  }
  return nullptr;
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

int standin_device() { return current_device().index(); }
void standin_set_device(int index) { Guard::State::setDeviceIndex(index); }

int64_t standin_live_bytes() { return allocated.now; }
int64_t standin_peak_bytes() { return allocated.peak; }
int64_t standin_reserved_bytes() { return reserved.now; }
int64_t standin_peak_reserved_bytes() { return reserved.peak; }
void standin_reset_peak() {
  for (Meter* meter : {&allocated, &reserved}) meter->peak = meter->now.load();
}

int64_t standin_stream() { return current_stream(); }
void standin_set_stream(int64_t id) {
  Guard().exchangeStream(c10::Stream(c10::Stream::UNSAFE, current_device(), id));
}
int standin_is_capturing(int64_t stream) { return capture.takes(stream); }
Event* standin_new_event() { return new Event; }
void standin_delete_event(Event* event) { delete event; }
void standin_record(Event* event, int64_t stream) { event->record(stream); }
void standin_record_stream(c10::StorageImpl* storage, int64_t stream) {
  Guard().recordDataPtrOnStream(storage->data_ptr(), c10::Stream(c10::Stream::UNSAFE, storage->device(), stream));
}
int standin_sync_debug_mode() { return sync_debug_mode; }
void standin_set_sync_debug_mode(int mode) { sync_debug_mode = mode; }

Graph* standin_new_graph() { return new Graph; }
void standin_delete_graph(Graph* graph) {
  if (graph != Graph::open) delete graph;
}
int64_t standin_graph_size(Graph* graph) { return graph->size(); }
void standin_touch(c10::StorageImpl* storage) { Graph::open->touch(*storage); }
void standin_add_launch(const char* name, int64_t stream, int (*failed)()) {
  Graph::open->add(name, stream, [failed] { TORCH_CHECK(!failed(), "a replayed launch failed"); });
}

// These return an error's message, or null.
const char* standin_wait(Event* event, int64_t stream) { return error_of([&] { event->hold_up(stream); }); }
const char* standin_synchronise(const char* name, Event* event) {
  return error_of([&] { synchronise(name, event); });
}
const char* standin_query(Event* event) {
  order.host_waits(event->clock);
  return error_of([] { transfers.finish(); });
}
const char* standin_use(const char* name, c10::TensorImpl* tensor, int writes, int64_t stream) {
  using Pointer = c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  return error_of([&] { use(name, at::Tensor(Pointer::reclaim_copy(tensor)), writes, stream); });
}
const char* standin_resize(c10::StorageImpl* storage, int64_t bytes) {
  return error_of([&] {
    const c10::DeviceGuard guard(storage->device());
    const auto old = storage->set_data_ptr(device_memory.allocate(bytes));
    if (bytes && old) std::memcpy(storage->mutable_data(), old.get(), std::min<size_t>(bytes, storage->nbytes()));
    storage->set_nbytes(bytes);
  });
}
const char* standin_pin(void* data, int64_t bytes) {
  at::globalContext().lazyInitDevice(c10::kCUDA);  // Until then, is_pinned() does not even ask.
  if (!data || bytes <= 0) return "invalid argument";
  return PinnedMemory::add(data, bytes) ? nullptr : "part or all of the requested memory range is already mapped";
}
const char* standin_unpin(void* data) {
  const auto range = PinnedMemory::range_at(data);
  if (!range || range->begin != reinterpret_cast<intptr_t>(data))
    return "pointer does not correspond to a registered memory region";
  PinnedMemory::remove(data);
  return error_of([&] { transfers.check_unused(*range); });
}
const char* standin_begin_capture(Graph* graph, int64_t pool_number, int binds_other_threads) {
  static auto& pools = *new std::map<int64_t, std::weak_ptr<Pool>>;
  auto pool = pools[pool_number].lock();
  if (!pool) pools[pool_number] = pool = std::make_shared<Pool>();
  return error_of([&] { graph->begin(pool, binds_other_threads); });
}
const char* standin_end_capture(Graph* graph) { return error_of([&] { graph->end(); }); }
const char* standin_replay(Graph* graph) { return error_of([&] { graph->replay(); }); }

void standin_count(const char* kind, const char* name, int64_t amount) { counts.add(kind, name, amount); }

const char* standin_counts() {
  thread_local std::string table;
  return (table = counts.table()).c_str();
}
}

}  // namespace standin
