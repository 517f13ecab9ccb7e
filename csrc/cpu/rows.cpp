// Each row comes from memory once; the later passes over it hit the cache.
#include "rows.h"

#include "simd.h"

namespace megadeep::cpu {
namespace {

template <class Element>
MEGADEEP_INLINE const Element* row_at(const void* buffer, int64_t offset) {
  return buffer ? static_cast<const Element*>(buffer) + offset : nullptr;
}

template <class Element>
MEGADEEP_INLINE Element* row_at(void* buffer, int64_t offset) {
  return buffer ? static_cast<Element*>(buffer) + offset : nullptr;
}

// Issued while a row is written, so that a later row's reads overlap with those writes.
template <class Element>
MEGADEEP_INLINE void prefetch(const Element* address) {
  __builtin_prefetch(address, /*write=*/0, /*locality=*/2);
}

// In rows. A narrow one is done sooner than memory answers.
int64_t prefetch_distance(const Problem& problem) { return (511 + problem.width) / problem.width; }

template <class Span>
MEGADEEP_INLINE void add_to(float* sums, Span span, Floats values) {
  store(sums, span, load(sums, span) + values);
}

MEGADEEP_INLINE Floats invertible(Floats weights) {
  return weights * weights < kLeastWeight * kLeastWeight ? Floats{} + kLeastWeight : weights;
}

// Centres before it squares, and corrects the rough mean by what is left, so a large mean costs no precision.
MEGADEEP_INLINE RowStats measure(const Problem& problem, const float* row, float row_sum) {
  constexpr int kChains = 4;  // independent sums, to hide the latency of an addition
  const float per_column = 1.0f / float(problem.width);
  const float rough_mean = problem.rms ? 0.0f : row_sum * per_column;
  Floats sums[kChains] = {}, squares[kChains] = {};
  auto accumulate = [&](auto span, int chain) MEGADEEP_INLINE_LAMBDA {
    const Floats centred = within(span, load(row, span) - rough_mean);
    sums[chain] += centred;
    squares[chain] += centred * centred;
  };
  int64_t column = 0;
  for (; column + kChains * kLanes <= problem.width; column += kChains * kLanes) {
    for (int chain = 0; chain < kChains; ++chain) accumulate(Whole{column + chain * kLanes}, chain);
  }
  for_each_span(column, problem.width, [&](auto span) MEGADEEP_INLINE_LAMBDA { accumulate(span, 0); });
  for (int chain = 1; chain < kChains; ++chain) {
    sums[0] += sums[chain];
    squares[0] += squares[chain];
  }
  const float correction = problem.rms ? 0.0f : sum_lanes(sums[0]) * per_column;
  const float variance = sum_lanes(squares[0]) * per_column - correction * correction;
  return {rough_mean + correction, 1.0f / __builtin_sqrtf((variance < 0.0f ? 0.0f : variance) + problem.eps)};
}

// The structs come by value so that the compiler knows that no store changes them.
template <class Stream, class Branch, bool kSkipRule>
void forward_rows(const Problem problem, const ForwardBuffers buffers, RowRange rows, float* norm_input) {
  const int64_t rows_ahead = prefetch_distance(problem);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const int64_t offset = row * problem.width;
    const int64_t ahead = row + rows_ahead < rows.end ? rows_ahead * problem.width : 0;
    const Stream* x = row_at<Stream>(buffers.x, offset);
    const Branch* branch = row_at<Branch>(buffers.branch, offset);
    Stream* out = row_at<Stream>(buffers.out, offset);
    Branch* copy = row_at<Branch>(buffers.copy, offset);
    Stream* saved = row_at<Stream>(buffers.normalized, offset);
    Branch* narrow_saved = row_at<Branch>(buffers.normalized, offset);
    const RowSeed seed = row_seed(problem.dropout, row);

    auto dropped_branch = [&](auto span) MEGADEEP_INLINE_LAMBDA {
      Floats values = load(branch, span);
      if (buffers.branch_bias) values += load(buffers.branch_bias, span);
      return drop(problem.dropout, seed, span.column, values);
    };

    Floats sum{};
    for_each_span(0, problem.width, [&](auto span) MEGADEEP_INLINE_LAMBDA {
      Floats values = load(x, span);
      if (!kSkipRule) values = problem.alpha * values + dropped_branch(span);
      store(norm_input, span, values);
      sum += values;
    });

    const RowStats stats = measure(problem, norm_input, sum_lanes(sum));
    if (buffers.stats) buffers.stats[row] = stats;

    for_each_span(0, problem.width, [&](auto span) MEGADEEP_INLINE_LAMBDA {
      prefetch(x + ahead + span.column);
      prefetch(branch + ahead + span.column);
      const Floats normalized = (load(norm_input, span) - stats.mean) * stats.inverse_std;
      const Floats weights = load(buffers.weight, span);
      Floats values = normalized * (!kSkipRule && problem.saves_output ? invertible(weights) : weights);
      if (buffers.bias) values += load(buffers.bias, span);
      if (kSkipRule) values = problem.alpha * values + dropped_branch(span);
      store(out, span, values);
      if (copy) store(copy, span, values);
      if (saved)
        problem.narrow_saved ? store(narrow_saved, span, normalized) : store(saved, span, normalized);
    });
  }
}

template <class Stream, class Branch, bool kSkipRule>
void backward_rows(const Problem problem, const BackwardBuffers buffers, RowRange rows,
                   float* grad_normalized, float* sums) {
  const float per_column = 1.0f / float(problem.width);
  const int64_t rows_ahead = prefetch_distance(problem);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const int64_t offset = row * problem.width;
    const int64_t ahead = row + rows_ahead < rows.end ? rows_ahead * problem.width : 0;
    const Stream* grad_out = row_at<Stream>(buffers.grad_out, offset);
    const Branch* grad_copy = row_at<Branch>(buffers.grad_copy, offset);
    const Stream* saved = row_at<Stream>(buffers.saved, offset);
    const Branch* narrow_saved = row_at<Branch>(buffers.saved, offset);
    Stream* grad_x = row_at<Stream>(buffers.grad_x, offset);
    Branch* grad_branch = row_at<Branch>(buffers.grad_branch, offset);
    const RowStats stats = buffers.stats[row];
    const RowSeed seed = row_seed(problem.dropout, row);

    auto load_normalized = [&](auto span) MEGADEEP_INLINE_LAMBDA {
      const Floats values = problem.narrow_saved ? load(narrow_saved, span) : load(saved, span);
      if (kSkipRule) return within(span, (values - stats.mean) * stats.inverse_std);
      return problem.saves_output ? values / invertible(load(buffers.weight, span)) : values;
    };
    auto pass_to_branch = [&](auto span, Floats grad) MEGADEEP_INLINE_LAMBDA {
      grad = drop(problem.dropout, seed, span.column, grad);
      if (grad_branch) store(grad_branch, span, grad);
      if (buffers.grad_branch_bias) add_to(sums + kBranchBias * problem.width, span, grad);
    };

    Floats sum{}, dot{};
    for_each_span(0, problem.width, [&](auto span) MEGADEEP_INLINE_LAMBDA {
      Floats grad = load(grad_out, span);
      if (grad_copy) grad += load(grad_copy, span);
      if (kSkipRule) {
        pass_to_branch(span, grad);
        grad *= problem.alpha;
      }
      const Floats normalized = load_normalized(span);
      add_to(sums + kWeight * problem.width, span, grad * normalized);
      if (buffers.grad_bias) add_to(sums + kBias * problem.width, span, grad);
      grad *= load(buffers.weight, span);
      store(grad_normalized, span, grad);
      sum += grad;
      dot += grad * normalized;
    });

    const float through_mean = problem.rms ? 0.0f : sum_lanes(sum) * per_column;
    const float through_variance = sum_lanes(dot) * per_column;

    for_each_span(0, problem.width, [&](auto span) MEGADEEP_INLINE_LAMBDA {
      prefetch(grad_out + ahead + span.column);
      problem.narrow_saved ? prefetch(narrow_saved + ahead + span.column)
                           : prefetch(saved + ahead + span.column);
      if (grad_copy) prefetch(grad_copy + ahead + span.column);
      Floats grad = load(grad_normalized, span) - through_mean - load_normalized(span) * through_variance;
      grad *= stats.inverse_std;
      if (!kSkipRule) {
        pass_to_branch(span, grad);
        grad *= problem.alpha;
      }
      store(grad_x, span, grad);
    });
  }
}

void forward(const Problem& problem, const ForwardBuffers& buffers, RowRange rows, float* scratch) {
  with_element_types(problem.dtypes, [&](auto stream, auto branch) {
    using Stream = decltype(stream);
    using Branch = decltype(branch);
    auto kernel =
        problem.skip_rule ? forward_rows<Stream, Branch, true> : forward_rows<Stream, Branch, false>;
    kernel(problem, buffers, rows, scratch);
  });
}

void backward(const Problem& problem, const BackwardBuffers& buffers, RowRange rows, float* scratch,
              float* sums) {
  with_element_types(problem.dtypes, [&](auto stream, auto branch) {
    using Stream = decltype(stream);
    using Branch = decltype(branch);
    auto kernel =
        problem.skip_rule ? backward_rows<Stream, Branch, true> : backward_rows<Stream, Branch, false>;
    kernel(problem, buffers, rows, scratch, sums);
  });
}

}  // namespace

#if defined(MEGADEEP_AVX512)
const RowKernels kAvx512Rows = {forward, backward};
#elif defined(MEGADEEP_AVX2)
const RowKernels kAvx2Rows = {forward, backward};
#else
const RowKernels kBaselineRows = {forward, backward};
#endif

}  // namespace megadeep::cpu
