// Reductions over the threads that share a row.
#pragma once

#include "packs.cuh"

namespace megadeep::cuda {

// Every thread of the row must call this, and each gets the same totals.
template <int kCount, class Join>
MEGADEEP_INLINE Pack<kCount> reduce_over_row(Pack<kCount> sums, Join join) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    sums = map([=](float sum) { return join(sum, __shfl_xor_sync(0xFFFFFFFFu, sum, distance)); }, sums);
  }
  if (blockDim.x == kWarp) return sums;

  __shared__ Pack<kCount> by_warp[kMaxThreads / kWarp];
  __syncthreads();  // the previous call's sums have been read
  if (threadIdx.x % kWarp == 0) by_warp[threadIdx.x / kWarp] = sums;
  __syncthreads();  // every warp's sums are written
  Pack<kCount> totals = by_warp[0];
  for (unsigned warp = 1; warp < blockDim.x / kWarp; ++warp) totals = map(join, totals, by_warp[warp]);
  return totals;
}

template <int kCount>
MEGADEEP_INLINE Pack<kCount> sum_over_row(Pack<kCount> sums) {
  return reduce_over_row(sums, [](float a, float b) { return a + b; });
}

}  // namespace megadeep::cuda
