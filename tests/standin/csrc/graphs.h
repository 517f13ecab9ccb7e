// A CUDA graph: launches with their addresses and scalars as they were at the capture. It owns no tensor.
#pragma once

#include <functional>

#include "counts.h"
#include "memory.h"

namespace standin {

class Graph {
 public:
  static inline Graph* open = nullptr;

  void begin(std::shared_ptr<Pool> pool, bool binds_other_threads) {
    static int64_t captures = 0;
    TORCH_CHECK(!pool_, "This CUDAGraph instance already owns a captured graph.");
    TORCH_CHECK(current_stream() != 0, "CUDA graphs must be captured on a non-default stream.");
    TORCH_CHECK(!open, "CUDA error: a capture is under way already");
    const auto stream = current_stream();
    capture = {++captures, stream, {{stream, false}}, std::this_thread::get_id(), binds_other_threads};
    capture_pool = pool_ = std::move(pool);
    open = this;
  }

  void end() {
    TORCH_CHECK(open == this && current_stream() == capture.origin,
                "Capture must end on the same stream it began on.");
    const Capture ended = std::exchange(capture, {});
    open = nullptr;
    capture_pool.reset();
    TORCH_CHECK(ended.thread == std::this_thread::get_id(),
                "CUDA error: attempt to terminate a thread-local capture sequence from another thread");
    TORCH_CHECK(!ended.invalid, "CUDA error: operation failed due to a previous error during capture");
    for (const auto& [stream, busy] : ended.streams)
      TORCH_CHECK(stream == ended.origin || !busy, "CUDA error: capturing stream has unjoined work");
    for (const auto& [address, block] : results_) {  // On a GPU, nothing has run.
      if (const auto alive = block.lock()) alive->poison();
    }
    complete_ = true;
  }

  void add(const std::string& name, c10::StreamId stream, std::function<void()> run) {
    capture.streams[stream] = true;
    nodes_.push_back({name, std::move(run), std::exchange(touched_, {})});
  }

  // The next launch uses this memory.
  void touch(const c10::StorageImpl& storage) {
    if (const auto block = DeviceMemory::block_of(storage)) touched_.push_back(block);
  }

  // Each replay makes this use, on the stream that it is launched on.
  void will_use(const DeviceMemory::Owner& block, const Use& use) { uses_.emplace_back(block, use); }

  // A kernel also runs as it is captured, for the shapes of its results, but writes only to the graph's own
  // memory. Floats there become NaN at the end. Integers stay, as a later capture may index with them.
  bool may_write(const at::Tensor& tensor) {
    const auto block = DeviceMemory::block_of(*tensor.storage().unsafeGetStorageImpl());
    if (!block || block->pool.lock() != pool_) return !tensor.numel();
    if (tensor.is_floating_point()) {
      results_[block->data] = block;
    } else {
      results_.erase(block->data);
    }
    return true;
  }

  void replay() const {
    TORCH_CHECK(complete_, "Called CUDAGraph::replay without a preceding successful capture.");
    counts.add("launch", "graph");
    const auto now = order.now(current_stream());
    for (const auto& [block, use] : uses_) {
      if (const auto alive = block.lock()) races.use(alive->history, {use.name, use.place, use.writes, now});
    }
    const c10::impl::ForceDispatchKeyGuard plain(
        c10::default_included_set, c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView);
    for (const auto& node : nodes_) {
      for (const auto& block : node.memory)
        TORCH_CHECK(!block.expired(), "a stale address: ", node.name, " was captured on a tensor that is gone");
      if (!node.name.empty()) counts.add("replayed", node.name);
      node.run();
    }
  }

  size_t size() const { return nodes_.size(); }

 private:
  struct Node {
    std::string name;
    std::function<void()> run;
    std::vector<std::weak_ptr<Block>> memory;
  };

  std::shared_ptr<Pool> pool_;
  std::vector<Node> nodes_;
  std::vector<std::weak_ptr<Block>> touched_;
  std::map<void*, std::weak_ptr<Block>> results_;
  std::vector<std::pair<std::weak_ptr<Block>, Use>> uses_;
  bool complete_ = false;
};

// Work on a stream reads or writes a tensor.
inline void use(const std::string& name, const at::Tensor& tensor, bool writes, c10::StreamId stream = current_stream()) {
  if (!tensor.is_cuda() || !tensor.numel()) return;
  TORCH_CHECK(tensor.storage().nbytes(), name, " got a tensor whose storage has been resized to nothing");
  const auto block = DeviceMemory::block_of(tensor.storage().data_ptr());
  if (!block) return;
  if (capture.takes(stream)) {
    Graph::open->will_use(block, {races.name("a graph's " + name), Footprint(tensor), writes});
  } else {
    races.use(block->history, {races.name(name), Footprint(tensor), writes, order.now(stream)});
  }
}

}  // namespace standin
