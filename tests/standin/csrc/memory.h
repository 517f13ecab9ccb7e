// Device memory and pinned memory. Both are the host's.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>

#include <atomic>
#include <cstring>
#include <mutex>
#include <set>

#include "races.h"
#include "streams.h"

namespace standin {

struct Meter {
  void add(int64_t bytes) { peak = std::max<int64_t>(peak, now += bytes); }
  std::atomic<int64_t> now{0}, peak{0};
};

inline Meter allocated, reserved;  // what tensors hold; that and what graphs' pools keep

struct Pool;

struct Block {
  static constexpr size_t kGranule = 512;  // as in PyTorch's caching allocator

  explicit Block(size_t size) : data(std::aligned_alloc(kGranule, size)), bytes(size) {
    TORCH_CHECK_WITH(OutOfMemoryError, data, "CUDA out of memory. Tried to allocate ", size, " bytes");
    poison();
    reserved.add(bytes);
  }
  ~Block() {
    reserved.add(-bytes);
    std::free(data);
  }
  void poison() { std::memset(data, 0xff, bytes); }  // NaN in every floating-point type, and -1 in the integers

  void* data;
  int64_t bytes;
  std::weak_ptr<Pool> pool;
  bool captured = false;  // No ordinary allocation gets it, even once its pool is gone.
  History history;
};

// What is allocated in a capture stays with its pool, and goes to later captures once its tensor is gone.
struct Pool {
  std::map<int64_t, std::vector<std::shared_ptr<Block>>> spare;  // by size
};

inline std::shared_ptr<Pool>& capture_pool = *new std::shared_ptr<Pool>;

struct HostBacked : c10::Allocator {
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
};

class DeviceMemory : public HostBacked {
 public:
  using Owner = std::shared_ptr<Block>;

  c10::DataPtr allocate(size_t bytes) override {
    if (bytes == 0) return {nullptr, current_device()};
    auto* owner = new Owner(take((bytes + Block::kGranule - 1) / Block::kGranule * Block::kGranule));
    allocated.add((*owner)->bytes);
    return {(*owner)->data, owner, release, current_device()};
  }

  // Null for memory that is not a device's.
  static Owner block_of(const c10::StorageImpl& storage) { return block_of(storage.data_ptr()); }
  static Owner block_of(const c10::DataPtr& data) {
    const auto* owner = data.cast_context<Owner>(release);
    return owner ? *owner : nullptr;
  }

 private:
  static Owner take(size_t bytes) {
    if (!capturing()) {
      const auto block = std::make_shared<Block>(bytes);
      races.allocate(block->history, Footprint(block->data, bytes), current_stream());
      return block;
    }
    auto& spare = capture_pool->spare[bytes];
    if (spare.empty()) spare.push_back(std::make_shared<Block>(bytes));
    const auto block = std::move(spare.back());
    spare.pop_back();
    block->pool = capture_pool;
    block->captured = true;
    return block;
  }

  static void release(void* context) {
    const std::unique_ptr<Owner> owner(static_cast<Owner*>(context));
    allocated.add(-(*owner)->bytes);
    if (const auto pool = (*owner)->pool.lock()) pool->spare[(*owner)->bytes].push_back(*owner);
    if (!(*owner)->captured) races.free((*owner)->history);
  }
};

inline void Guard::recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const {
  if (const auto block = DeviceMemory::block_of(data)) races.record(block->history, stream.id());
}

// What torch's allocator has pinned, and what cudaHostRegister has.
class PinnedMemory : public HostBacked {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    void* data = std::aligned_alloc(64, bytes / 64 * 64 + 64);
    add(data, bytes / 64 * 64 + 64);
    return {data, data, release, c10::Device(c10::kCPU)};
  }

  // False if some of it is pinned already.
  static bool add(const void* data, int64_t bytes) {
    const Footprint range(data, bytes);
    const std::lock_guard locked(lock_);
    const auto next = ranges_.upper_bound(range.begin);
    return (next == ranges_.end() || next->second.begin >= range.end) && ranges_.emplace(range.end, range).second;
  }

  static void remove(const void* data) {
    const std::lock_guard locked(lock_);
    ranges_.erase(ranges_.upper_bound(reinterpret_cast<intptr_t>(data)));
  }

  static std::optional<Footprint> range_at(const void* data) {
    const auto address = reinterpret_cast<intptr_t>(data);
    const std::lock_guard locked(lock_);
    const auto next = ranges_.upper_bound(address);
    return next != ranges_.end() && next->second.begin <= address ? std::optional(next->second) : std::nullopt;
  }

 private:
  static void release(void* data) {
    remove(data);
    std::free(data);
  }

  static inline std::mutex lock_;
  static inline auto& ranges_ = *new std::map<intptr_t, Footprint>;  // by their ends
};

inline DeviceMemory device_memory;
inline PinnedMemory pinned_memory;

// A CPU tensor over the same bytes. It does not keep them alive.
inline at::Tensor on_host(const at::Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  const auto& storage = tensor.storage();
  c10::Storage borrowed({}, storage.nbytes(), c10::DataPtr(storage.mutable_data(), c10::kCPU));
  auto alias = at::detail::make_tensor<c10::TensorImpl>(
      std::move(borrowed), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return alias;
}

inline at::Tensor empty(c10::IntArrayRef size, std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
                        std::optional<c10::Device> device, std::optional<bool>,
                        std::optional<c10::MemoryFormat> format) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, &device_memory, c10::DispatchKeySet(c10::DispatchKey::CUDA),
                                   c10::dtype_or_default(dtype), format);
}

inline at::Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride,
                                std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
                                std::optional<c10::Device> device, std::optional<bool>) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, &device_memory,
                                           c10::DispatchKeySet(c10::DispatchKey::CUDA),
                                           c10::dtype_or_default(dtype));
}

}  // namespace standin
