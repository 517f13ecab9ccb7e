// A block takes a warp's worth of packs across one group of rows. A thread keeps its columns from row to row,
// so its share of a bias's gradient stays in registers.
#pragma once

#include "../elementwise.h"
#include "totals.cuh"

namespace megadeep::cuda {

constexpr int kTileWarps = 8;

MEGADEEP_INLINE int64_t pack_of_thread() { return int64_t{blockIdx.x} * kWarp + threadIdx.x; }

template <class Body>
MEGADEEP_INLINE void for_each_row_of_group(int64_t rows, Body body) {
  const int64_t size = (rows + gridDim.y - 1) / gridDim.y, begin = size * blockIdx.y;
  const int64_t end = begin + size < rows ? begin + size : rows;
  for (int64_t row = begin + threadIdx.y; row < end; row += kTileWarps) body(row);
}

// Writes the block's sums to its row of the partials. Every thread must call this, even one without columns.
template <int kLanes>
MEGADEEP_INLINE void write_partials(const BiasGradient& bias, int64_t length, int64_t column,
                                    bool has_columns, Pack<kLanes> sums) {
  __shared__ Pack<kLanes> by_warp[kTileWarps][kWarp];
  __syncthreads();  // the previous columns' sums have been read
  by_warp[threadIdx.y][threadIdx.x] = sums;
  __syncthreads();  // every warp's sums are written
  if (threadIdx.y > 0 || !has_columns) return;
#pragma unroll
  for (int warp = 1; warp < kTileWarps; ++warp) sums = sums + by_warp[warp][threadIdx.x];
  store(bias.partials + blockIdx.y * length + column, sums);
}

static __global__ void __launch_bounds__(kWarp* kSummingWarps)
    add_to_bias_gradient(const BiasGradient bias, int64_t groups, int64_t length) {
  add_up_partials(bias.partials, groups, length, length, true, bias.total);
}

}  // namespace megadeep::cuda
