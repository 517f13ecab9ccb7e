// Device memory and pinned memory. Both are the host's.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/FakeGuardImpl.h>

#include <atomic>
#include <cstring>
#include <mutex>
#include <set>

namespace standin {

using Guard = c10::impl::FakeGuardImpl<c10::kCUDA>;  // holds each thread's current device

inline c10::Device current_device() { return {c10::kCUDA, Guard::getDeviceIndex()}; }

inline std::atomic<int64_t> live_bytes{0}, peak_bytes{0};

struct HostBacked : c10::Allocator {
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
};

class DeviceMemory : public HostBacked {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    if (bytes == 0) return {nullptr, current_device()};
    auto* block = new Block((bytes + kGranule - 1) / kGranule * kGranule);
    return {block->data, block, [](void* owner) { delete static_cast<Block*>(owner); }, current_device()};
  }

 private:
  static constexpr size_t kGranule = 512;  // as in PyTorch's caching allocator

  struct Block {
    explicit Block(size_t size) : data(std::aligned_alloc(kGranule, size)), bytes(size) {
      TORCH_CHECK_WITH(OutOfMemoryError, data, "CUDA out of memory. Tried to allocate ", size, " bytes");
      std::memset(data, 0xff, size);  // NaN in every floating-point type, and -1 in the integers
      peak_bytes = std::max<int64_t>(peak_bytes, live_bytes += bytes);
    }
    ~Block() {
      live_bytes -= bytes;
      std::free(data);
    }
    void* data;
    int64_t bytes;
  };
};

class PinnedMemory : public HostBacked {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    void* data = std::aligned_alloc(64, bytes / 64 * 64 + 64);
    const std::lock_guard locked(lock_);
    blocks_.insert(data);
    return {data, data, release, c10::Device(c10::kCPU)};
  }

  static bool holds(const void* data) {
    const std::lock_guard locked(lock_);
    return blocks_.count(data);
  }

 private:
  static void release(void* data) {
    const std::lock_guard locked(lock_);
    blocks_.erase(data);
    std::free(data);
  }

  static inline std::mutex lock_;
  static inline std::set<const void*>& blocks_ = *new std::set<const void*>;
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
