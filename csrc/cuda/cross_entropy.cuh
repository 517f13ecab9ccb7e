// A row of logits belongs to a warp or to a block. Forward reads it once, and backward rewrites it once.
#pragma once

#include "math.cuh"
#include "reduce.cuh"

namespace megadeep::cuda {

// Each thread keeps its sum of exponentials relative to the largest logit that it has seen so far.
template <class Element, int kLanes>
static __global__ void __launch_bounds__(kMaxThreads) summarise_rows(const CrossEntropy call) {
  for_each_row(call.rows, [&](int64_t row) {
    const Element* logits = static_cast<const Element*>(call.logits) + row * call.columns;
    const bool counts = call.targets[row] >= 0;
    float most = -FLT_MAX, exp_sum = 0.0f, sum = 0.0f;
    for_each_pack<Layout<kLanes, 0>>(counts ? call.ids : 0, [&](int, int64_t column) {
      Pack<kLanes> values = load<kLanes>(logits + column);
      if (column + kLanes <= call.ids) {
        sum += sum_lanes(values);
      } else {
#pragma unroll
        for (int lane = 0; lane < kLanes; ++lane) {
          sum += column + lane < call.ids ? values.lanes[lane] : 0.0f;
          if (column + lane >= call.ids) values.lanes[lane] = -INFINITY;
        }
      }
      const float before = most;
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) most = fmaxf(most, values.lanes[lane]);
      const Pack<kLanes> shares = map([](float x) { return Math::exp(x); }, values - most);
      exp_sum = exp_sum * Math::exp(before - most) + sum_lanes(shares);
    });
    auto larger = [](float a, float b) { return fmaxf(a, b); };
    const float row_most = reduce_over_row(Pack<1>{most}, larger).lanes[0];
    const Pack<2> totals = sum_over_row(Pack<2>{exp_sum * Math::exp(most - row_most), sum});
    if (threadIdx.x > 0) return;
    const int64_t target = target_column(call, row);
    write_summary(call, row, counts ? row_most + logf(totals.lanes[0]) : 0.0f, totals.lanes[1],
                  target < 0 ? 0.0f : widen(logits[target]));
  });
}

static __global__ void __launch_bounds__(kMaxThreads) combine_rows(const CrossEntropy call) {
  const int64_t row = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (row < call.rows) combine_row(call, row);
}

template <class Element, int kLanes>
static __global__ void __launch_bounds__(kMaxThreads) differentiate_rows(const CrossEntropy call) {
  for_each_row(call.rows, [&](int64_t row) {
    Element* logits = static_cast<Element*>(call.logits) + row * call.columns;
    const int64_t counted = call.targets[row] < 0 ? 0 : call.ids, target = target_column(call, row);
    const LogitGradient terms = logit_gradient(call, row);
    const float log_sum = call.log_sums[row];
    for_each_pack<Layout<kLanes, 0>>(call.columns, [&](int, int64_t column) {
      Pack<kLanes> grad{};
      if (column < counted) {
        const int real_lanes = int(counted - column), target_lane = int(target - column);
        const Pack<kLanes> values = load<kLanes>(logits + column) - log_sum;
#pragma unroll
        for (int lane = 0; lane < kLanes; ++lane) {
          const float spread = Math::exp(values.lanes[lane]) * terms.of_share - terms.everywhere;
          if (lane < real_lanes) grad.lanes[lane] = lane == target_lane ? spread - terms.at_target : spread;
        }
      }
      store(logits + column, grad);
    });
  });
}

}  // namespace megadeep::cuda
