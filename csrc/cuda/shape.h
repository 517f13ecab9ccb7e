// How rows are laid over threads, and how many blocks a launch has.
#pragma once

#include <algorithm>
#include <cstdint>

namespace megadeep::cuda {

constexpr int kWarp = 32;
constexpr int kMaxThreads = 512;  // a block this size may use 128 registers a thread
constexpr int kVectorLanes = 8;   // 16 bytes of a 16-bit type
constexpr int kScalarPacks = 8;
constexpr int kNarrowRowsPerBlock = 8;
constexpr int kMaxNarrowWidth = kWarp * 2 * kVectorLanes;
constexpr int64_t kMaxForwardBlocks = 1 << 20;
constexpr int kBackwardThreadsPerMultiprocessor = 512;
constexpr int kSpareMultiprocessors = 16;  // for NCCL; a small GPU spares at most a quarter of its own

// A pack is `lanes` adjacent columns. A thread holds `packs` of them in registers; 0 means that the row is
// too wide for that, and each pass reads it again.
template <int lanes, int packs>
struct Layout {
  static constexpr int kLanes = lanes;
  static constexpr int kPacks = packs;
  static constexpr bool kHeld = packs > 0;
  static constexpr int kSlots = kHeld ? packs : 1;
  static constexpr bool kHasSpareRegisters = lanes * packs <= 16;
};

// A block is threads_per_row x rows_per_block: a warp for each of several narrow rows, or one wide row.
struct Shape {
  int lanes;
  int packs;
  int threads_per_row;
  int rows_per_block;
};

inline int64_t divide_up(int64_t count, int64_t size) { return (count + size - 1) / size; }

// `aligned` says that every buffer of rows starts on a multiple of 16 bytes.
inline Shape choose_shape(int64_t width, bool aligned) {
  auto spread = [width](int lanes, int packs) -> Shape {
    const int threads = int(divide_up(width, lanes * packs * kWarp)) * kWarp;
    return {lanes, packs, threads, threads == kWarp ? kNarrowRowsPerBlock : 1};
  };
  if (aligned && width % kVectorLanes == 0) {
    if (width <= kWarp * kVectorLanes) return spread(kVectorLanes, 1);
    if (width <= kMaxThreads * kVectorLanes * 2) return spread(kVectorLanes, 2);
    if (width <= kMaxThreads * kVectorLanes * 4) return spread(kVectorLanes, 4);
  }
  if (width <= kMaxThreads * kScalarPacks) return spread(1, kScalarPacks);
  return {1, 0, kMaxThreads, 1};
}

// Calls visit(Layout<lanes, packs>{}). These are all the layouts that are compiled.
template <class Visit>
void with_layout(const Shape& shape, Visit visit) {
  if (shape.lanes == 1) return shape.packs == 0 ? visit(Layout<1, 0>{}) : visit(Layout<1, kScalarPacks>{});
  if (shape.packs == 1) return visit(Layout<kVectorLanes, 1>{});
  if (shape.packs == 2) return visit(Layout<kVectorLanes, 2>{});
  return visit(Layout<kVectorLanes, 4>{});
}

inline int64_t forward_blocks(const Shape& shape, int64_t rows) {
  return std::min(divide_up(rows, shape.rows_per_block), kMaxForwardBlocks);
}

// Each block writes one set of partial sums, so there are no more blocks than run at once. They must do so
// while NCCL's kernels hold some multiprocessors: a block's rows are fixed, so one that had to wait for
// another would double the time. The margin is the same in every layout, as it sets the order of the sums.
inline int64_t backward_blocks(const Shape& shape, int64_t rows, int multiprocessors) {
  const int per_multiprocessor =
      kBackwardThreadsPerMultiprocessor / (shape.threads_per_row * shape.rows_per_block);
  const int64_t usable = multiprocessors - std::min(kSpareMultiprocessors, multiprocessors / 4);
  return std::min(divide_up(rows, shape.rows_per_block), usable * per_multiprocessor);
}

}  // namespace megadeep::cuda
