// The op of ../streams/call.h. A block works on one row at a time, and takes its streams in turn.
#include <cuda_runtime.h>

#include "../streams/backward.h"
#include "kernels.h"
#include "launch.cuh"
#include "reduce.cuh"
#include "totals.cuh"

namespace megadeep::cuda {
namespace {

constexpr int kHeldPacks = 2;

// The Row of ../streams/forward.h.
template <class Layout>
struct Row {
  static constexpr int kLanes = Layout::kLanes;
  using Values = Pack<kLanes>;
  using Sum = float;

  struct At {
    int slot, column;
  };

  struct Held {
    float* memory;  // if the row is too wide for registers
    Values slots[Layout::kSlots];

    MEGADEEP_METHOD Values get(At at) const { return Layout::kHeld ? slots[at.slot] : load(memory, at); }
    MEGADEEP_METHOD void set(At at, const Values& values) {
      if constexpr (Layout::kHeld) {
        slots[at.slot] = values;
      } else {
        store(memory, at, values);
      }
    }
  };

  int64_t width;
  float* memory;

  MEGADEEP_METHOD Held hold(int number) const {
    return {Layout::kHeld ? nullptr : memory + number * width, {}};
  }

  template <class Body>
  MEGADEEP_METHOD void each(Body body) const {
    for_each_pack<Layout>(width, [&](int slot, int64_t column) { body(At{slot, int(column)}); });
  }

  template <class Element>
  MEGADEEP_INLINE Values load(const Element* row, At at) {
    return cuda::load<kLanes>(row + at.column);
  }
  template <class Element>
  MEGADEEP_INLINE void store(Element* row, At at, const Values& values) {
    cuda::store(row + at.column, values);
  }
  MEGADEEP_INLINE Values parameter(const float* row, At at) { return load_parameter<kLanes>(row, at.column); }
  MEGADEEP_INLINE Values drop(const Dropout& dropout, RowSeed seed, At at, const Values& values) {
    return cuda::drop(dropout, seed, at.column, values);
  }
  MEGADEEP_INLINE Values within(At, const Values& values) { return values; }

  MEGADEEP_INLINE float fold(const Values& values) { return sum_lanes(values); }
  MEGADEEP_INLINE float total(float sum) { return sum_over_row(Pack<1>{sum}).lanes[0]; }
  MEGADEEP_INLINE streams::Pair totals(float first, float second) {
    const Pack<2> sums = sum_over_row(Pack<2>{first, second});
    return {sums.lanes[0], sums.lanes[1]};
  }
  MEGADEEP_INLINE float tally(const float* floats) { return floats[threadIdx.x]; }
  MEGADEEP_INLINE void set_tally(float* floats, float sum) { floats[threadIdx.x] = sum; }
  MEGADEEP_INLINE float inverse_root(float value) { return rsqrtf(value); }
  MEGADEEP_INLINE bool leads() { return threadIdx.x == 0; }
};

template <class Element, class Layout>
__global__ void __launch_bounds__(kMaxThreads, 1) mix_streams(const streams::Forward call, float* workspace) {
  const int64_t width = call.numbers.width,
                held_floats = Layout::kHeld ? 0 : streams::Workspace::kHeldRows * width;
  const Row<Layout> row{width, workspace + blockIdx.x * held_floats};
  for_each_row(call.numbers.rows, [&](int64_t number) { streams::forward_row<Element>(row, call, number); });
}

template <class Element, class Layout>
__global__ void __launch_bounds__(kMaxThreads, 1)
    differentiate_streams(const streams::Backward call, const streams::Workspace space, float* workspace) {
  const Row<Layout> row{call.numbers.width, workspace + blockIdx.x * space.size};
  streams::backward_group<Element>(row, call, space, row.memory, blockIdx.x, call.numbers.rows, gridDim.x);
}

// blockIdx.y is the parameter.
__global__ void __launch_bounds__(kWarp* kSummingWarps)
    add_up_stream_sums(const streams::Backward call, const streams::Workspace space, const float* workspace,
                       int64_t blocks) {
  float* total = nullptr;
  int64_t start = 0, length = 0;
#pragma unroll
  for (int kind = 0; kind < streams::kGradients; ++kind) {
    if (kind == int(blockIdx.y))
      total = call.totals[kind], start = space.starts[kind], length = space.lengths[kind];
  }
  if (total && int64_t{blockIdx.x} * kWarp < length)
    add_up_partials(workspace + start, blocks, space.size, length, true, total);
}

// The number of threads depends on the width alone, so the workspace's size is known before the buffers are.
int threads_for(int64_t width) {
  return int(std::min<int64_t>(divide_up(width, kVectorLanes * kHeldPacks * kWarp) * kWarp, kMaxThreads));
}

// Calls visit(Element{}, Layout{}).
template <class Visit>
void with_row(const streams::Numbers& numbers, bool aligned, Visit visit) {
  with_element_type(numbers.bfloat16, [&](auto element) {
    if (!aligned || numbers.width % kVectorLanes != 0) return visit(element, Layout<1, 0>{});
    if (numbers.width > kMaxThreads * kVectorLanes * kHeldPacks)
      return visit(element, Layout<kVectorLanes, 0>{});
    visit(element, Layout<kVectorLanes, kHeldPacks>{});
  });
}

// Each block has its own part of the workspace, so there are no more blocks than run at once.
int64_t resident_blocks(int64_t rows, int64_t width, int multiprocessors) {
  return backward_blocks({kVectorLanes, kHeldPacks, threads_for(width), 1}, rows, multiprocessors);
}

}  // namespace

int64_t Kernels::streams_workspace_floats(int64_t rows, int64_t streams, int64_t width) const {
  const int64_t each = streams::workspace_for(streams, width, threads_for(width)).size;
  return resident_blocks(rows, width, multiprocessors_) * each;
}

void Kernels::run(const streams::Forward& call, float* workspace, void* stream) const {
  const int64_t rows = call.numbers.rows, width = call.numbers.width;
  if (rows == 0) return;
  use_device(device_);
  const bool aligned =
      all_aligned({call.x, call.branch, call.write.saved, call.read.saved, call.out, call.mixed, call.copy});
  const dim3 all_rows(std::min(rows, kMaxForwardBlocks)),
      resident(resident_blocks(rows, width, multiprocessors_));
  const dim3 block(threads_for(width));
  with_row(call.numbers, aligned, [&](auto element, auto layout) {
    launch("launching the streams' forward", mix_streams<decltype(element), decltype(layout)>,
           decltype(layout)::kHeld ? all_rows : resident, block, stream, call, workspace);
  });
}

void Kernels::run(const streams::Backward& call, float* workspace, void* stream) const {
  const streams::Numbers& numbers = call.numbers;
  if (numbers.rows == 0) return;
  use_device(device_);
  const bool aligned =
      all_aligned({call.entered, call.grad_out, call.grad_mixed, call.earlier[0].saved, call.earlier[1].saved,
                   call.write.saved, call.read.saved, call.grad_x, call.grad_branch});
  const int threads = threads_for(numbers.width);
  const int64_t blocks = resident_blocks(numbers.rows, numbers.width, multiprocessors_);
  const streams::Workspace space = streams::workspace_for(numbers.streams, numbers.width, threads);
  with_row(numbers, aligned, [&](auto element, auto layout) {
    launch("launching the streams' backward", differentiate_streams<decltype(element), decltype(layout)>,
           dim3(blocks), dim3(threads), stream, call, space, workspace);
  });
  launch("launching the sum of the streams' parameters' gradients", add_up_stream_sums,
         dim3(divide_up(numbers.streams * numbers.width, kWarp), streams::kGradients),
         dim3(kWarp, kSummingWarps), stream, call, space, workspace, blocks);
}

}  // namespace megadeep::cuda
