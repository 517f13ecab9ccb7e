// The second stage of a sum over rows: the partial sums are added in a fixed order, with no atomics.
#pragma once

#include "packs.cuh"

namespace megadeep::cuda {

constexpr int kSummingWarps = 16;

// A block is kWarp columns x kSummingWarps. There are `count` rows of partial sums, `stride` apart.
MEGADEEP_INLINE void add_up_partials(const float* partials, int64_t count, int64_t stride, int64_t width,
                                     bool accumulate, float* totals) {
  const int64_t column = int64_t{blockIdx.x} * kWarp + threadIdx.x;
  float sum = 0.0f;
  if (column < width) {
    for (int64_t row = threadIdx.y; row < count; row += kSummingWarps) sum += partials[row * stride + column];
  }
  __shared__ float by_warp[kSummingWarps][kWarp];
  by_warp[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();  // every warp's share is written
  if (threadIdx.y == 0 && column < width) {
    for (int warp = 1; warp < kSummingWarps; ++warp) sum += by_warp[warp][threadIdx.x];
    totals[column] = accumulate ? totals[column] + sum : sum;
  }
}

}  // namespace megadeep::cuda
