#include "elementwise.h"

#include "../formulas.h"
#include "exponential.h"

namespace megadeep::cpu {
namespace {

struct Math {
  MEGADEEP_INLINE Floats magnitude(Floats x) { return Floats(Words(x) & 0x7FFFFFFF); }
  MEGADEEP_INLINE Floats reciprocal(Floats x) { return 1.0f / x; }
  MEGADEEP_INLINE Floats exp(Floats x, float factor = 1.0f) { return power_of_two(x * (factor * kLog2E)); }
};

// Stores a gradient, and adds it to the bias's.
template <class Element, class Span>
MEGADEEP_INLINE void store_and_sum(Element* row, float* sums, int64_t offset, Span span, Floats values) {
  store(row + offset, span, values);
  if (sums) store(sums + offset, span, load(sums + offset, span) + values);
}

template <class Element, int kKind, bool kBackward>
void activate_rows(const Activation call, RowRange rows, float* sums) {
  constexpr bool kGated = kKind == Activation::kSwiglu;
  const int64_t width = call.width, gates = kGated ? width : 0;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const Element* x = static_cast<const Element*>(call.x) + row * (gates + width);
    for_each_span(0, width, [&](auto span) MEGADEEP_INLINE_LAMBDA {
      const auto [value, slope] = activate<kKind, Math>(load(x + gates, span));
      const Floats up = kGated ? load(x, span) : Floats{} + 1.0f;
      store(static_cast<Element*>(call.out) + row * width, span, value * up);
      if constexpr (kBackward) {
        const Floats grad = load(static_cast<const Element*>(call.grad_out) + row * width, span);
        Element* grad_x = static_cast<Element*>(call.grad_x) + row * (gates + width);
        if constexpr (kGated) store_and_sum(grad_x, sums, 0, span, grad * value);
        store_and_sum(grad_x, sums, gates, span, grad * up * slope);
      }
    });
  }
}

void activation(const Activation& call, RowRange rows, float* sums) {
  with_element_type(call.bfloat16, [&](auto element) {
    with_variant(call, [&](auto kind, auto backward) {
      activate_rows<decltype(element), decltype(kind)::value, decltype(backward)::value>(call, rows, sums);
    });
  });
}

template <class Element>
void affine_rows(const Affine call, RowRange rows) {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const Element* normalized = static_cast<const Element*>(call.normalized) + row * call.width;
    Element* out = static_cast<Element*>(call.out) + row * call.width;
    for_each_span(0, call.width, [&](auto span) MEGADEEP_INLINE_LAMBDA {
      store(out, span, load(normalized, span) * load(call.weight, span) + load(call.bias, span));
    });
  }
}

void affine(const Affine& call, RowRange rows) {
  with_element_type(call.bfloat16, [&](auto element) { affine_rows<decltype(element)>(call, rows); });
}

// Half a head often fills half a vector. With its length known, it is loaded without a call to memcpy.
struct HalfVector {
  static constexpr int64_t column = 0;
  static constexpr int count = kLanes / 2;
};

template <class Element>
void rotate_rows(const Rotary call, RowRange rows, float* sums) {
  const int64_t turning = call.query_heads + call.key_heads, all = turning + call.key_heads;
  const int64_t half = call.width / 2;
  const float sign = call.inverse ? -1.0f : 1.0f;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const int64_t sequence = row / call.length, token = row % call.length;
    Element* packed = static_cast<Element*>(call.packed) + row * all * call.width;
    for (int64_t head = 0; head < (call.v ? all : turning); ++head) {
      const HeadSource<Element> source = source_of<Element>(call, head);
      const Element* from = source.start + sequence * source.batch_stride + token * source.token_stride;
      const int64_t column = head * call.width;
      if (!call.cos || head >= turning) {
        for_each_span(0, call.width, [&](auto span) MEGADEEP_INLINE_LAMBDA {
          store_and_sum(packed, sums, column, span, load(from, span));
        });
        continue;
      }
      auto turn = [&](auto span) MEGADEEP_INLINE_LAMBDA {
        const Floats cos = load(call.cos + token * half, span);
        const Floats sin = load(call.sin + token * half, span) * sign;
        const Floats first = load(from, span), second = load(from + half, span);
        store_and_sum(packed, sums, column, span, first * cos - second * sin);
        store_and_sum(packed, sums, column + half, span, second * cos + first * sin);
      };
      half == HalfVector::count ? turn(HalfVector{}) : for_each_span(0, half, turn);
    }
  }
}

void rotary(const Rotary& call, RowRange rows, float* sums) {
  with_element_type(call.bfloat16, [&](auto element) { rotate_rows<decltype(element)>(call, rows, sums); });
}

// The second pass finds the row in the cache.
template <class Element>
void summarise_row(const CrossEntropy& call, int64_t row) {
  if (call.targets[row] < 0) return write_summary(call, row, 0.0f, 0.0f, 0.0f);
  const Element* logits = static_cast<const Element*>(call.logits) + row * call.columns;
  Floats mosts = Floats{} - FLT_MAX, sums{}, exp_sums{};
  for_each_span(0, call.ids, [&](auto span) MEGADEEP_INLINE_LAMBDA {
    const Floats values = load(logits, span);
    mosts = (Ints(lane_numbers()) < span.count) & (values > mosts) ? values : mosts;
    sums += values;
  });
  float most = mosts[0];
  for (int lane = 1; lane < kLanes; ++lane) most = fmaxf(most, mosts[lane]);
  for_each_span(0, call.ids, [&](auto span) MEGADEEP_INLINE_LAMBDA {
    exp_sums += within(span, Math::exp(load(logits, span) - most));
  });
  const int64_t target = target_column(call, row);
  const float picked = target < 0 ? 0.0f : load(logits, Tail{target, 1})[0];
  write_summary(call, row, most + logf(sum_lanes(exp_sums)), sum_lanes(sums), picked);
}

template <class Element>
void differentiate_row(const CrossEntropy& call, int64_t row) {
  Element* logits = static_cast<Element*>(call.logits) + row * call.columns;
  const int64_t counted = call.targets[row] < 0 ? 0 : call.ids, target = target_column(call, row);
  const LogitGradient terms = logit_gradient(call, row);
  const float log_sum = call.log_sums[row];
  for_each_span(0, counted, [&](auto span) MEGADEEP_INLINE_LAMBDA {
    const Ints is_target = Ints(lane_numbers()) == int32_t(target - span.column);
    const Floats grad = Math::exp(load(logits, span) - log_sum) * terms.of_share - terms.everywhere;
    store(logits, span, grad - zero_unless(is_target, Floats{} + terms.at_target));
  });
  __builtin_memset(logits + counted, 0, (call.columns - counted) * sizeof(Element));
}

void cross_entropy(const CrossEntropy& call, RowRange rows) {
  with_element_type(call.bfloat16, [&](auto element) {
    using Element = decltype(element);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      if (call.step == CrossEntropy::kSummarise) summarise_row<Element>(call, row);
      if (call.step == CrossEntropy::kCombine) combine_row(call, row);
      if (call.step == CrossEntropy::kDifferentiate) differentiate_row<Element>(call, row);
    }
  });
}

}  // namespace

#if defined(MEGADEEP_AVX512)
const ElementwiseKernels kAvx512Elementwise = {activation, affine, rotary, cross_entropy};
#elif defined(MEGADEEP_AVX2)
const ElementwiseKernels kAvx2Elementwise = {activation, affine, rotary, cross_entropy};
#else
const ElementwiseKernels kBaselineElementwise = {activation, affine, rotary, cross_entropy};
#endif

}  // namespace megadeep::cpu
