#pragma once

#include "column_sums.cuh"
#include "fp8.cuh"
#include "math.cuh"
#include "reduce.cuh"

namespace megadeep::cuda {

// `partials` is [blocks][kParameters][width]; sum_partials finishes the parameters' gradients.
// kCasts: it also writes `buffers.cast`.
template <class Stream, class Branch, class Layout, bool kCasts>
static __global__ void __launch_bounds__(kMaxThreads, 1)
    backward_rows(const Problem problem, const BackwardBuffers buffers, float* partials) {
  constexpr int kLanes = Layout::kLanes;
  using Values = Pack<kLanes>;
  struct Inputs {
    Values grad;
    Values saved;
  };
  const float per_column = 1.0f / float(problem.width);
  const float alpha_after_norm = problem.skip_rule ? problem.alpha : 1.0f;
  const float alpha_before_norm = problem.skip_rule ? 1.0f : problem.alpha;
  ColumnSums<Layout> sums(partials + int64_t{blockIdx.x} * kParameters * problem.width, problem.width);

  for_each_row(problem.rows, [&](int64_t row) {
    const int64_t offset = row * problem.width;
    const RowSeed seed = row_seed(problem.dropout, row);
    const RowStats stats = buffers.stats[row];
    const RowStats of_saved = problem.skip_rule ? stats : RowStats{0.0f, 1.0f};

    auto read_inputs = [&](int64_t column) {
      Inputs inputs{load<kLanes>(static_cast<const Stream*>(buffers.grad_out) + offset + column),
                    problem.narrow_saved
                        ? load<kLanes>(static_cast<const Branch*>(buffers.saved) + offset + column)
                        : load<kLanes>(static_cast<const Stream*>(buffers.saved) + offset + column)};
      if (buffers.grad_copy) {
        inputs.grad =
            inputs.grad + load<kLanes>(static_cast<const Branch*>(buffers.grad_copy) + offset + column);
      }
      return inputs;
    };
    // Turns a saved output back into the normalised values.
    auto unweighted = [&](Inputs inputs, int64_t column) {
      auto quotient = [](float out, float weight) { return out * Math::reciprocal(invertible(weight)); };
      if (problem.saves_output)
        inputs.saved = map(quotient, inputs.saved, load_parameter<kLanes>(buffers.weight, column));
      return inputs;
    };
    auto normalized_of = [&](const Inputs& inputs) {
      return (inputs.saved - of_saved.mean) * of_saved.inverse_std;
    };
    // Rounded on its own, not fused into its users, so that both passes see the same value.
    auto grad_normalized_of = [&](const Inputs& inputs, int64_t column) {
      auto product = [](float grad, float weight) { return __fmul_rn(grad, weight); };
      return map(product, inputs.grad * alpha_after_norm, load_parameter<kLanes>(buffers.weight, column));
    };

    // A loop of loads alone, so that they are all in flight together.
    Inputs held[Layout::kSlots] = {};
    if constexpr (Layout::kHeld) {
      for_each_pack<Layout>(problem.width,
                            [&](int slot, int64_t column) { held[slot] = read_inputs(column); });
      for_each_pack<Layout>(problem.width,
                            [&](int slot, int64_t column) { held[slot] = unweighted(held[slot], column); });
    }
    auto inputs_at = [&](int slot, int64_t column) {
      return Layout::kHeld ? held[slot] : unweighted(read_inputs(column), column);
    };

    Pack<2> projections{};
    for_each_pack<Layout>(problem.width, [&](int slot, int64_t column) {
      const Inputs inputs = inputs_at(slot, column);
      const Values grad = grad_normalized_of(inputs, column);
      projections = projections + Pack<2>{sum_lanes(grad), sum_lanes(grad * normalized_of(inputs))};
    });
    projections = sum_over_row(projections);
    const float through_mean = problem.rms ? 0.0f : projections.lanes[0] * per_column;
    const float through_variance = projections.lanes[1] * per_column;

    for_each_pack<Layout>(problem.width, [&](int slot, int64_t column) {
      const Inputs inputs = inputs_at(slot, column);
      const Values normalized = normalized_of(inputs);
      const Values grad_norm_output = inputs.grad * alpha_after_norm;
      sums.add(kWeight, slot, column, grad_norm_output * normalized);
      if (buffers.grad_bias) sums.add(kBias, slot, column, grad_norm_output);

      const Values grad_centred = grad_normalized_of(inputs, column) - through_mean;
      const Values grad_norm_input = (grad_centred + normalized * -through_variance) * stats.inverse_std;
      store(static_cast<Stream*>(buffers.grad_x) + offset + column, grad_norm_input * alpha_before_norm);

      const Values grad_branch =
          drop(problem.dropout, seed, column, problem.skip_rule ? inputs.grad : grad_norm_input);
      if (buffers.grad_branch)
        store(static_cast<Branch*>(buffers.grad_branch) + offset + column, grad_branch);
      if (buffers.grad_branch_bias) sums.add(kBranchBias, slot, column, grad_branch);
      if constexpr (kCasts) held[slot].grad = grad_branch;
    });
    if constexpr (kCasts) {
      cast_row<Layout>(buffers.cast, row, problem.width, [&](int slot, int64_t column) {
        return Layout::kHeld ? held[slot].grad
                             : load<kLanes>(static_cast<const Branch*>(buffers.grad_branch) + offset + column);
      });
    }
  });
  sums.finish();
}

}  // namespace megadeep::cuda
