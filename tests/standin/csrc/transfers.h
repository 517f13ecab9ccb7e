// Copies, and the host's waits for the device.
#pragma once

#include <list>

#include "graphs.h"

namespace standin {

// Copies from and to pinned memory that the host has not waited for. Until it has, it sees NaN where they write.
class Transfers {
 public:
  void to_host(const at::Tensor& to, const at::Tensor& from) {
    const std::lock_guard locked(lock_);
    const auto earlier = check_order(to, true);
    unfinished_.push_back({to.variable_data(), Footprint(to), order.now(current_stream()), dense(to).copy_(on_host(from))});
    unfinished_.back().hide();
    for (auto* copy : earlier) copy->remember();
    unfinished_.back().remember();
  }

  void to_device(const at::Tensor& to, const at::Tensor& from) {
    const std::lock_guard locked(lock_);
    const auto earlier = check_order(from, false);
    for (auto* copy : earlier) copy->show();
    on_host(to).copy_(from);
    for (auto* copy : earlier) copy->hide();
    unfinished_.push_back({from.variable_data(), Footprint(from), order.now(current_stream())});
    unfinished_.back().remember();
  }

  // For a copy that the host waits for.
  void check_blocking(const at::Tensor& host, bool writes) {
    const std::lock_guard locked(lock_);
    check_order(host, writes);
  }

  void check_unused(const Footprint& range) {
    const std::lock_guard locked(lock_);
    TORCH_CHECK(std::ranges::none_of(unfinished_, [&](const Copy& copy) { return copy.place.overlaps(range); }),
                "pinned memory was unregistered while a non_blocking copy was still using it: wait first");
  }

  // Ends those that the host has waited for.
  void finish() {
    std::list<Copy> finished;  // Freeing a tensor may run Python, so these outlive the lock.
    const std::lock_guard locked(lock_);
    for (auto next = unfinished_.begin(); next != unfinished_.end();) {
      const auto copy = next++;
      if (!order.is_over(copy->moment)) continue;
      finished.splice(finished.end(), unfinished_, copy);
      copy->check_untouched();
      if (!copy->writes()) continue;
      const auto later = overlapping(copy->place);
      copy->show();
      for (auto* other : later) other->hide();
      for (auto* other : later) other->remember();
    }
  }

 private:
  struct Copy {
    bool writes() const { return result.defined(); }
    void show() const {
      if (writes()) host.copy_(result);
    }
    void hide() const {
      if (!writes()) return;
      const auto poison = dense(host);
      std::memset(poison.data_ptr(), 0xff, poison.nbytes());
      host.copy_(poison);
    }
    void remember() { seen = dense(host).copy_(host); }
    void check_untouched() const {
      TORCH_CHECK(!std::memcmp(host.contiguous().const_data_ptr(), seen.const_data_ptr(), seen.nbytes()),
                  "pinned memory was changed while a non_blocking copy was still ", writes() ? "writing" : "reading",
                  " it: wait first");
    }

    at::Tensor host;
    Footprint place;
    Moment moment;
    at::Tensor result, seen;  // what it writes; what the host's memory holds meanwhile
  };

  static at::Tensor dense(const at::Tensor& like) { return at::detail::empty_cpu(like.sizes(), like.scalar_type()); }
  static const char* name(bool writes) { return writes ? "a copy to the host" : "a copy to the device"; }

  std::vector<Copy*> overlapping(const Footprint& place) {
    std::vector<Copy*> found;
    for (auto& copy : unfinished_) {
      if (!copy.place.overlaps(place)) continue;
      copy.check_untouched();
      found.push_back(&copy);
    }
    return found;
  }

  // Returns the unfinished copies of the same memory.
  std::vector<Copy*> check_order(const at::Tensor& host, bool writes) {
    const auto stream = current_stream();
    const auto earlier = overlapping(Footprint(host));
    for (const auto* copy : earlier) {
      TORCH_CHECK(!(writes || copy->writes()) || order.precedes(copy->moment, stream), "a race in pinned memory: ",
                  name(writes), " on stream ", stream, " does not wait for ", name(copy->writes()), " on stream ",
                  copy->moment.stream);
    }
    return earlier;
  }

  std::mutex lock_;
  std::list<Copy> unfinished_;
};

inline Transfers& transfers = *new Transfers;
inline std::atomic<int> sync_debug_mode{0};

// The host waits for an event, by default for the current stream.
inline void synchronise(const std::string& name, const Event* event = nullptr) {
  const bool whole_device = name == "cuda.synchronize";
  // PyTorch's own check misses these two.
  TORCH_CHECK(sync_debug_mode != 2 || whole_device || name == "Event.synchronize",
              "called a synchronizing CUDA operation");
  const bool bound = capture.binds_other_threads || capture.thread == std::this_thread::get_id();
  if (capturing() || (capture.number && (bound || whole_device)))
    capture.refuse("operation not permitted when stream is capturing (" + name + ")");
  counts.add("sync", name);
  if (whole_device) {
    order.host_waits_for_all();
  } else {
    order.host_waits(event ? event->clock : order.record(current_stream()));
  }
  transfers.finish();
}

inline bool is_pinned(const at::Tensor& tensor) {
  const auto range = PinnedMemory::range_at(tensor.const_data_ptr());
  TORCH_CHECK(!range || range->holds(Footprint(tensor)),
              "CUDA error: invalid argument (a copy goes beyond the range that cudaHostRegister has pinned)");
  return range.has_value();
}

inline at::Tensor& copy_(at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  if (!to.numel()) return to;
  const bool crosses = !to.is_cuda() || !from.is_cuda();
  const std::string name = !crosses ? "aten::copy_" : to.is_cuda() ? "host to device" : "device to host";
  use(name, from, false);
  use(name, to, true);
  // The driver stages pageable memory while the host waits, whatever `non_blocking` says.
  if (crosses && !(is_pinned(to.is_cuda() ? from : to) && non_blocking)) {
    synchronise(name);
    transfers.check_blocking(to.is_cuda() ? from : to, !to.is_cuda());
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
