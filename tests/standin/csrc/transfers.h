// Copies, and the host's waits for the device.
#pragma once

#include <deque>

#include "graphs.h"

namespace standin {

// Copies from and to pinned memory that the host has not waited for. Any wait that follows one will do.
class Transfers {
 public:
  int64_t begun() const { return begun_; }

  void to_host(const at::Tensor& to, const at::Tensor& from) {
    const auto values = to.clone().copy_(on_host(from));
    if (to.is_non_overlapping_and_dense()) std::memset(to.data_ptr(), 0xff, to.nbytes());
    add([to = to.variable_data(), values] { to.copy_(values); });
  }

  void to_device(const at::Tensor& to, const at::Tensor& from) {
    on_host(to).copy_(from);
    add([from = from.variable_data(), then = from.clone(c10::MemoryFormat::Contiguous)] {
      TORCH_CHECK(!std::memcmp(from.contiguous().data_ptr(), then.data_ptr(), then.nbytes()),
                  "pinned memory was changed while a non_blocking copy was still reading it: wait first");
    });
  }

  void finish(int64_t count) {
    const std::lock_guard locked(lock_);
    while (!unfinished_.empty() && begun_ - int64_t(unfinished_.size()) < count) {
      const auto last_part = std::move(unfinished_.front());
      unfinished_.pop_front();
      last_part();
    }
  }

 private:
  void add(std::function<void()> last_part) {
    const std::lock_guard locked(lock_);
    unfinished_.push_back(std::move(last_part));
    ++begun_;
  }

  std::mutex lock_;
  std::deque<std::function<void()>> unfinished_;
  std::atomic<int64_t> begun_{0};
};

inline Transfers& transfers = *new Transfers;
inline std::atomic<int> sync_debug_mode{0};

// The host waits until the first `copies` transfers are done, or by default all.
inline void synchronise(const std::string& name, int64_t copies = -1) {
  const bool whole_device = name == "cuda.synchronize";
  // PyTorch's own check misses these two.
  TORCH_CHECK(sync_debug_mode != 2 || whole_device || name == "Event.synchronize",
              "called a synchronizing CUDA operation");
  const bool bound = capture.binds_other_threads || capture.thread == std::this_thread::get_id();
  if (capturing() || (capture.number && (bound || whole_device)))
    capture.refuse("operation not permitted when stream is capturing (" + name + ")");
  counts.add("sync", name);
  transfers.finish(copies < 0 ? transfers.begun() : copies);
}

inline at::Tensor& copy_(at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  if (!to.numel()) return to;
  const bool crosses = !to.is_cuda() || !from.is_cuda();
  const std::string name = !crosses ? "aten::copy_" : to.is_cuda() ? "host to device" : "device to host";
  // The driver stages pageable memory while the host waits, whatever `non_blocking` says.
  if (crosses && !(non_blocking && PinnedMemory::holds((to.is_cuda() ? from : to).storage().data()))) {
    synchronise(name);
    on_host(to).copy_(on_host(from));
  } else if (capturing()) {
    for (const auto& tensor : {to, from}) Graph::open->touch(*tensor.storage().unsafeGetStorageImpl());
    Graph::open->add(name, current_stream(), [to = on_host(to), from = on_host(from)] { to.copy_(from); });
    if (Graph::open->may_write(to)) on_host(to).copy_(on_host(from));
  } else {
    counts.add(crosses ? "transfer" : "launch", name);
    if (!crosses) {
      on_host(to).copy_(on_host(from));
    } else if (to.is_cuda()) {
      transfers.to_device(to, from);
    } else {
      transfers.to_host(to, from);
    }
  }
  return to;
}

}  // namespace standin
