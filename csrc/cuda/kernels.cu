// Launches the fused op.
#include "kernels.h"

#include <type_traits>

#include "backward.cuh"
#include "forward.cuh"
#include "launch.cuh"

namespace megadeep::cuda {
namespace {

dim3 block_of(const Shape& shape) { return dim3(shape.threads_per_row, shape.rows_per_block); }

// Calls visit(Stream{}, Branch{}, Constant<casts>{}). A cast to FP8 is compiled for training's dtypes alone.
template <class Visit>
void with_kernel_types(const Problem& problem, const Fp8Rows& cast, Visit visit) {
  if (cast.values) return visit(float{}, BFloat16{}, Constant<true>{});
  with_element_types(problem.dtypes,
                     [&](auto stream, auto branch) { visit(stream, branch, Constant<false>{}); });
}

}  // namespace

Kernels::Kernels(int device) : device_(device), multiprocessors_(0) {
  use_device(device_);
  check(cudaDeviceGetAttribute(&multiprocessors_, cudaDevAttrMultiProcessorCount, device_),
        "querying the device");
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, sum_partials), "loading the kernels");
}

void Kernels::forward(const Problem& problem, const ForwardBuffers& buffers, void* stream) const {
  if (problem.rows == 0) return;
  use_device(device_);
  const bool aligned =
      all_aligned({buffers.x, buffers.branch, buffers.out, buffers.copy, buffers.normalized,
                   buffers.cast.values});
  const Shape shape = choose_shape(problem.width, aligned);
  const dim3 grid(forward_blocks(shape, problem.rows));
  with_kernel_types(problem, buffers.cast, [&](auto stream_element, auto branch_element, auto casts) {
    with_layout(shape, [&](auto layout) {
      constexpr bool kCasts = decltype(casts)::value;
      // Holding an unaligned row leaves no registers for its cast. Training has no such rows.
      using Chosen =
          std::conditional_t<kCasts && decltype(layout)::kLanes == 1, Layout<1, 0>, decltype(layout)>;
      auto kernel = forward_rows<decltype(stream_element), decltype(branch_element), Chosen, kCasts>;
      launch("launching the fused op's forward", kernel, grid, block_of(shape), stream, problem, buffers);
    });
  });
}

void Kernels::backward(const Problem& problem, const BackwardBuffers& buffers, float* workspace,
                       void* stream) const {
  use_device(device_);
  const bool aligned = all_aligned({buffers.grad_out, buffers.grad_copy, buffers.saved, buffers.grad_x,
                                    buffers.grad_branch, buffers.cast.values});
  const Shape shape = choose_shape(problem.width, aligned);
  const int64_t blocks = backward_blocks(shape, problem.rows, multiprocessors_);
  if (blocks > 0) {
    with_kernel_types(problem, buffers.cast, [&](auto stream_element, auto branch_element, auto casts) {
      with_layout(shape, [&](auto layout) {
        auto kernel = backward_rows<decltype(stream_element), decltype(branch_element), decltype(layout),
                                    decltype(casts)::value>;
        launch("launching the fused op's backward", kernel, dim3(blocks), block_of(shape), stream, problem,
               buffers, workspace);
      });
    });
  }
  launch("launching the sum of the parameters' gradients", sum_partials,
         dim3(divide_up(problem.width, kWarp), kParameters), dim3(kWarp, kSummingWarps), stream, workspace,
         blocks, problem.width, problem.accumulate, buffers);
}

// Enough for either alignment, since the buffers are not known yet.
int64_t Kernels::workspace_floats(int64_t rows, int64_t width) const {
  const int64_t blocks = std::max(backward_blocks(choose_shape(width, true), rows, multiprocessors_),
                                  backward_blocks(choose_shape(width, false), rows, multiprocessors_));
  return blocks * kParameters * width;
}

}  // namespace megadeep::cuda
