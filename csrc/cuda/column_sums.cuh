// The parameters' gradients, summed over rows in two stages and in a fixed order, with no atomics.
#pragma once

#include "totals.cuh"

namespace megadeep::cuda {

// The first stage: one block's sums over its rows, which end up in `partials`, [kParameters][width].
template <class Layout>
class ColumnSums {
 public:
  using Values = Pack<Layout::kLanes>;

  __device__ ColumnSums(float* partials, int64_t width) : partials_(partials), width_(width) {
    if constexpr (!kInRegisters) {
      for (int parameter = 0; parameter < kParameters; ++parameter) {
        for_each_pack<Layout>(width_, [&](int, int64_t column) { store(at(parameter, column), Values{}); });
      }
    }
  }

  __device__ __forceinline__ void add(Parameter parameter, int slot, int64_t column, const Values& values) {
    if constexpr (kInRegisters) {
      sums_[parameter][slot] = sums_[parameter][slot] + values;
    } else {
      store(at(parameter, column), load<Layout::kLanes>(at(parameter, column)) + values);
    }
  }

  // Every thread of the block must call this, after its last row.
  __device__ __forceinline__ void finish() {
    if constexpr (kInRegisters) {
#pragma unroll
      for (int parameter = 0; parameter < kParameters; ++parameter) {
        if (blockDim.y == 1) {
          write(sums_[parameter], at(parameter, 0));
        } else {
          merge_narrow_rows(sums_[parameter], at(parameter, 0));
        }
      }
    }
  }

 private:
  // The widest layouts have no registers to spare. They have one row to a block, so each thread owns its
  // columns of `partials` and adds to them in place.
  static constexpr bool kInRegisters = Layout::kHeld && Layout::kHasSpareRegisters;

  __device__ __forceinline__ float* at(int parameter, int64_t column) const {
    return partials_ + parameter * width_ + column;
  }

  __device__ __forceinline__ void write(const Values* sums, float* row) const {
    for_each_pack<Layout>(width_, [&](int slot, int64_t column) { store(row + column, sums[slot]); });
  }

  __device__ __forceinline__ void merge_narrow_rows(const Values* sums, float* row) const {
    __shared__ __align__(16) float by_warp[kNarrowRowsPerBlock][kMaxNarrowWidth];
    write(sums, by_warp[threadIdx.y]);
    __syncthreads();  // every warp's row is written
    for (int column = threadIdx.y * kWarp + threadIdx.x; column < width_;
         column += kNarrowRowsPerBlock * kWarp) {
      float total = 0.0f;
      for (int warp = 0; warp < kNarrowRowsPerBlock; ++warp) total += by_warp[warp][column];
      row[column] = total;
    }
    __syncthreads();  // the rows may be overwritten
  }

  float* partials_;
  int64_t width_;
  Values sums_[kParameters][Layout::kSlots] = {};
};

// The second stage. blockIdx.y is the parameter.
static __global__ void __launch_bounds__(kWarp* kSummingWarps)
    sum_partials(const float* partials, int64_t blocks, int64_t width, bool accumulate,
                 const BackwardBuffers buffers) {
  float* totals = blockIdx.y == kWeight ? buffers.grad_weight
                  : blockIdx.y == kBias ? buffers.grad_bias
                                        : buffers.grad_branch_bias;
  if (!totals) return;
  add_up_partials(partials + blockIdx.y * width, blocks, kParameters * width, width, accumulate, totals);
}

}  // namespace megadeep::cuda
