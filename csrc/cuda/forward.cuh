#pragma once

#include "fp8.cuh"
#include "reduce.cuh"

namespace megadeep::cuda {

// kCasts: it also writes `buffers.cast`.
template <class Stream, class Branch, class Layout, bool kCasts>
static __global__ void __launch_bounds__(kMaxThreads, Layout::kHasSpareRegisters ? 2 : 1)
    forward_rows(const Problem problem, const ForwardBuffers buffers) {
  constexpr int kLanes = Layout::kLanes;
  using Values = Pack<kLanes>;
  const float per_column = 1.0f / float(problem.width);

  for_each_row(problem.rows, [&](int64_t row) {
    const int64_t offset = row * problem.width;
    const RowSeed seed = row_seed(problem.dropout, row);

    auto dropped_branch = [&](int64_t column) {
      Values values = load<kLanes>(static_cast<const Branch*>(buffers.branch) + offset + column);
      if (buffers.branch_bias) values = values + load_parameter<kLanes>(buffers.branch_bias, column);
      return drop(problem.dropout, seed, column, values);
    };
    auto read_norm_input = [&](int64_t column) {
      const Values x = load<kLanes>(static_cast<const Stream*>(buffers.x) + offset + column);
      return problem.skip_rule ? x : x * problem.alpha + dropped_branch(column);
    };
    Values held[Layout::kSlots] = {};
    auto norm_input = [&](int slot, int64_t column) {
      return Layout::kHeld ? held[slot] : read_norm_input(column);
    };

    float sum = 0.0f;
    for_each_pack<Layout>(problem.width, [&](int slot, int64_t column) {
      held[slot] = read_norm_input(column);
      sum += sum_lanes(held[slot]);
    });
    const float rough_mean = problem.rms ? 0.0f : sum_over_row(Pack<1>{sum}).lanes[0] * per_column;

    // Centres before it squares, and corrects the rough mean by what is left, so a large mean costs no
    // precision.
    Pack<2> moments{};
    for_each_pack<Layout>(problem.width, [&](int slot, int64_t column) {
      const Values centred = norm_input(slot, column) - rough_mean;
      moments = moments + Pack<2>{sum_lanes(centred), sum_lanes(centred * centred)};
    });
    moments = sum_over_row(moments) * per_column;
    const float correction = problem.rms ? 0.0f : moments.lanes[0];
    const float variance = moments.lanes[1] - correction * correction;
    const RowStats stats{rough_mean + correction, rsqrtf((variance < 0.0f ? 0.0f : variance) + problem.eps)};
    if (buffers.stats && threadIdx.x == 0) buffers.stats[row] = stats;

    for_each_pack<Layout>(problem.width, [&](int slot, int64_t column) {
      const Values normalized = (norm_input(slot, column) - stats.mean) * stats.inverse_std;
      Values weights = load_parameter<kLanes>(buffers.weight, column);
      if (problem.saves_output) weights = map([](float weight) { return invertible(weight); }, weights);
      Values values = normalized * weights;
      if (buffers.bias) values = values + load_parameter<kLanes>(buffers.bias, column);
      if (problem.skip_rule) values = values * problem.alpha + dropped_branch(column);
      store(static_cast<Stream*>(buffers.out) + offset + column, values);
      if (buffers.copy) store(static_cast<Branch*>(buffers.copy) + offset + column, values);
      if constexpr (kCasts) held[slot] = values;
      if (!buffers.normalized) return;
      if (problem.narrow_saved) return store(static_cast<Branch*>(buffers.normalized) + offset + column, normalized);
      store(static_cast<Stream*>(buffers.normalized) + offset + column, normalized);
    });
    if constexpr (kCasts) {
      cast_row<Layout>(buffers.cast, row, problem.width, [&](int slot, int64_t column) {
        return Layout::kHeld ? held[slot]
                             : load<kLanes>(static_cast<const Branch*>(buffers.copy) + offset + column);
      });
    }
  });
}

}  // namespace megadeep::cuda
