// The arithmetic that the CUDA kernels and their C++ twins share.
//
// A Number is a float or a vector of them. Math has magnitude(x), reciprocal(x), and exp(x, factor = 1), which
// is e to their product. That product must not be positive.
#pragma once

#include <cfloat>
#include <cmath>

#include "dropout.h"
#include "elementwise.h"

namespace megadeep {

template <class Number>
struct WithSlope {
  Number value, slope;
};

// GELU, its tanh form, ReLU, or the SiLU of SwiGLU's gate. Value and slope share one exponential.
template <int kKind, class Math, class Number>
MEGADEEP_INLINE WithSlope<Number> activate(Number x) {
  if constexpr (kKind == Activation::kGelu) {
    const Number bell = Math::exp(x * x, -0.5f);
    // Abramowitz and Stegun 26.2.17, divided by sqrt(2 pi): the tail is within 7.5e-8.
    const Number t = Math::reciprocal(1.0f + 0.2316419f * Math::magnitude(x));
    const Number series =
        0.127414796f + t * (-0.142248368f + t * (0.710706871f + t * (-0.726576013f + t * 0.530702714f)));
    const Number tail = bell * t * series;
    const Number cdf = x < 0.0f ? tail : 1.0f - tail;
    return {x * cdf, cdf + 0.3989422804f * x * bell};
  } else if constexpr (kKind == Activation::kRelu) {
    const Number zero{};
    return {x <= 0.0f ? zero : x, x <= 0.0f ? zero : zero + 1.0f};  // NaN stays
  } else {
    // Both are x times the sigmoid of some z: of x itself, or of a cubic, which saturates long before 30.
    Number z = x, x_times_z_slope = x;
    if constexpr (kKind == Activation::kGeluTanh) {
      const Number limit = Number{} + 30.0f, held = x > limit ? limit : x < -limit ? -limit : x;
      z = held * (1.5957691216f + 0.0713548163f * held * held);
      x_times_z_slope = held * (1.5957691216f + 0.2140644488f * held * held);
    }
    // The sigmoids of |z| and of -|z|, neither of which overflows or cancels.
    const Number decay = Math::exp(Math::magnitude(z), -1.0f);
    const Number larger = Math::reciprocal(1.0f + decay), smaller = decay * larger;
    const Number sigmoid = x < 0.0f ? smaller : larger;
    return {x * sigmoid, sigmoid + x_times_z_slope * (smaller * larger)};
  }
}

// Where a head of `packed` comes from: its first element in sequence 0, and the strides from there.
template <class Element>
struct HeadSource {
  const Element* start;
  int64_t batch_stride, token_stride;
};

template <class Element>
MEGADEEP_INLINE HeadSource<Element> source_of(const Rotary& call, int64_t head) {
  auto within = [](const void* data, HeadStrides strides, int64_t index) {
    return HeadSource<Element>{static_cast<const Element*>(data) + index * strides.head, strides.batch,
                               strides.token};
  };
  if (head < call.query_heads) return within(call.q, call.q_strides, head);
  head -= call.query_heads;
  if (head < call.key_heads) return within(call.k, call.k_strides, head);
  return within(call.v, call.v_strides, head - call.key_heads);
}

// The column of a row's target, or -1 if another rank holds it.
MEGADEEP_INLINE int64_t target_column(const CrossEntropy& call, int64_t row) {
  const int64_t column = call.targets[row] - call.first_id;
  return column >= 0 && column < call.ids ? column : -1;
}

MEGADEEP_INLINE void write_summary(const CrossEntropy& call, int64_t row, float log_sum, float sum,
                                   float picked) {
  call.summaries[CrossEntropy::kLogSum * call.rows + row] = log_sum;
  call.summaries[CrossEntropy::kSum * call.rows + row] = sum;
  call.summaries[CrossEntropy::kPicked * call.rows + row] = picked;
}

// Every rank adds in the same order, so all get the same bits.
MEGADEEP_INLINE void combine_row(const CrossEntropy& call, int64_t row) {
  auto summary = [&](int64_t rank, int kind) {
    return call.summaries[(rank * CrossEntropy::kSummaries + kind) * call.rows + row];
  };
  float most = -FLT_MAX, exp_sum = 0.0f, sum = 0.0f, target = 0.0f;
  for (int64_t rank = 0; rank < call.ranks; ++rank) most = fmaxf(most, summary(rank, CrossEntropy::kLogSum));
  for (int64_t rank = 0; rank < call.ranks; ++rank) {
    exp_sum += expf(summary(rank, CrossEntropy::kLogSum) - most);
    sum += summary(rank, CrossEntropy::kSum);
    target += summary(rank, CrossEntropy::kPicked);
  }
  if (call.label_smoothing != 0.0f) target += call.label_smoothing * (sum / float(call.vocabulary) - target);
  const float log_sum = call.log_sums[row] = most + logf(exp_sum);
  call.losses[row] = call.targets[row] < 0 ? 0.0f : log_sum - target + call.z_loss * log_sum * log_sum;
}

// A logit's gradient is of_share * softmax - everywhere, less `at_target` in the target's column.
struct LogitGradient {
  float of_share, everywhere, at_target;
};

MEGADEEP_INLINE LogitGradient logit_gradient(const CrossEntropy& call, int64_t row) {
  const float grad = call.losses[row];
  const float of_share = grad * (1.0f + 2.0f * call.z_loss * call.log_sums[row]);
  return {call.summaries ? of_share + call.summaries[row] : of_share,
          grad * call.label_smoothing / float(call.vocabulary), grad * (1.0f - call.label_smoothing)};
}

}  // namespace megadeep
