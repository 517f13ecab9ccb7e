// Launches the calls of ../experts/call.h.
#include <cuda_runtime.h>

#include "../experts/rows.h"
#include "kernels.h"
#include "launch.cuh"
#include "reduce.cuh"
#include "routing.cuh"

namespace megadeep::cuda {
namespace {

// The Row of ../experts/rows.h.
template <int kLanes>
struct Row {
  using Values = Pack<kLanes>;
  using Sum = float;

  template <class Body>
  MEGADEEP_INLINE void each(int64_t width, Body body) {
    for_each_pack<Layout<kLanes, 0>>(width, [&](int, int64_t column) { body(column); });
  }
  template <class Element>
  MEGADEEP_INLINE Values load(const Element* row, int64_t column) {
    return cuda::load<kLanes>(row + column);
  }
  template <class Element>
  MEGADEEP_INLINE void store(Element* row, int64_t column, const Values& values) {
    cuda::store(row + column, values);
  }
  MEGADEEP_INLINE float fold(const Values& values) { return sum_lanes(values); }
  MEGADEEP_INLINE float total(float sum) { return sum_over_row(Pack<1>{sum}).lanes[0]; }
  MEGADEEP_INLINE bool leads() { return threadIdx.x == 0; }
};

template <class Call, class Element, int kLanes>
__global__ void __launch_bounds__(kMaxThreads, 2) move_rows(const Call call, int64_t rows) {
  for_each_row(rows, [&](int64_t row) { experts::move_row<Element, Row<kLanes>>(call, row); });
}

// blockIdx.y is the expert, and a thread takes one pack.
template <int kLanes>
__global__ void __launch_bounds__(kMaxThreads) add_used_terms(const experts::AddUsed call) {
  const int64_t column = (int64_t{blockIdx.x} * kMaxThreads + threadIdx.x) * kLanes;
  if (column < call.width && experts::has_rows(call, blockIdx.y))
    experts::add_terms<Row<kLanes>>(call, blockIdx.y, column);
}

// A row gets a thread for each pack, up to `most_threads`. Rows of one warp share a block.
template <class Call>
void launch_rows(const char* action, const Call& call, int64_t rows, int most_threads, bool aligned,
                 void* stream) {
  if (rows == 0) return;
  const bool wide = aligned && call.shape.width % kVectorLanes == 0;
  const int64_t packs = wide ? call.shape.width / kVectorLanes : call.shape.width;
  const int threads = int(std::clamp<int64_t>(divide_up(packs, kWarp) * kWarp, kWarp, most_threads));
  const dim3 block(threads, threads == kWarp ? kNarrowRowsPerBlock : 1);
  const dim3 grid(std::min(divide_up(rows, block.y), kMaxForwardBlocks));
  with_packs(call.shape.bfloat16, wide, [&](auto element, auto lanes) {
    launch(action, move_rows<Call, decltype(element), decltype(lanes)::value>, grid, block, stream, call,
           rows);
  });
}

}  // namespace

void Kernels::run(const experts::Route& call, void* stream) const {
  use_device(device_);
  const int count = call.gating.experts;
  const int64_t chunks = divide_up(call.gating.tokens, experts::kChunkTokens);
  auto choose = count <= 2 * kWarp   ? choose_in_chunks<2>
                : count <= 8 * kWarp ? choose_in_chunks<8>
                                     : choose_in_chunks<experts::kMostExperts / kWarp>;
  if (chunks > 0)
    launch("launching the choice of experts", choose, dim3(chunks), dim3(kWarp, kChunkWarps), stream, call);
  launch("launching the count of the experts' rows", sum_over_chunks, dim3(count), kWarp, stream, call,
         chunks);
  // Without tokens, one block must still write the ends.
  const int64_t blocks =
      divide_up(std::max<int64_t>(call.gating.tokens * call.gating.active, 1), kMaxThreads);
  launch("launching the placing of the experts' rows", place_choices, dim3(blocks), kMaxThreads, stream, call,
         chunks);
}

void Kernels::run(const experts::LogitsGradient& call, void* stream) const {
  if (call.gating.tokens == 0) return;
  use_device(device_);
  const dim3 grid(std::min(divide_up(call.gating.tokens, kNarrowRowsPerBlock), kMaxForwardBlocks));
  launch("launching the gradient of the router's logits", differentiate_gates, grid,
         dim3(kWarp, kNarrowRowsPerBlock), stream, call);
}

void Kernels::run(const experts::Scatter& call, void* stream) const {
  use_device(device_);
  launch_rows("launching the scatter to the experts", call, call.shape.tokens, kMaxThreads,
              all_aligned({call.x, call.rows}), stream);
}

void Kernels::run(const experts::Gather& call, void* stream) const {
  use_device(device_);
  launch_rows("launching the gather from the experts", call, call.shape.tokens, kMaxThreads,
              all_aligned({call.rows, call.onto, call.out}), stream);
}

// A warp for each choice needs no barrier. A token's warps are neighbours, and share its row in the cache.
void Kernels::run(const experts::GatherGradients& call, void* stream) const {
  use_device(device_);
  launch_rows("launching the gather's gradients", call, call.shape.tokens * call.shape.active, kWarp,
              all_aligned({call.grad, call.rows, call.of_rows}), stream);
}

void Kernels::run(const experts::AddUsed& call, void* stream) const {
  if (call.experts == 0 || call.width == 0) return;
  use_device(device_);
  const bool wide = call.width % kVectorLanes == 0 && all_aligned({call.terms, call.totals});
  const dim3 grid(divide_up(call.width, kMaxThreads * (wide ? kVectorLanes : 1)), call.experts);
  launch("launching the sum of the experts' gradients",
         wide ? add_used_terms<kVectorLanes> : add_used_terms<1>, grid, kMaxThreads, stream, call);
}

}  // namespace megadeep::cuda
