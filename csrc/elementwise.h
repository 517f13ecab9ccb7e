// One call of each kernel that runs between a layer's GEMMs or after the head's, as every device receives it.
//
// Elements are fp32 or bf16, and the arithmetic is fp32. Buffers are contiguous unless they have strides, and
// aligned to their element only. megadeep/ops/elementwise/ has checked their shapes and dtypes.
#pragma once

#include <cstdint>

#include "problem.h"

namespace megadeep {

// Rows are worked on in `groups` ranges. A bias's gradient is summed over each range, and then over the
// ranges in a fixed order.
struct BiasGradient {
  float* total;     // optional; it is added to
  float* partials;  // [groups][the bias's length], and need not be cleared
};

// Backward writes `out` again, so that it need not be saved.
struct Activation {
  enum Kind : int { kGelu, kRelu, kSwiglu, kGeluTanh };

  int64_t rows, groups;
  bool bfloat16;
  int kind;
  int64_t width;  // of `out`; under SwiGLU a row of x is `width` values and then their gates
  const void* x;
  void* out;
  const void* grad_out;  // only in backward
  void* grad_x;          // may be grad_out
  BiasGradient bias;     // of the projection that made x
};

// A norm's output again, from the normalised rows that the fused op has saved.
struct Affine {
  int64_t rows, groups;
  bool bfloat16;
  int64_t width;
  const void* normalized;
  const float *weight, *bias;
  void* out;
};

// The strides of [batch][heads][length][width], whose last axis is dense.
struct HeadStrides {
  int64_t batch, head, token;
};

// Rotary positions. Channel i of a query or key turns with channel i + width / 2. A row of `packed` is a
// token's queries, keys and values. Forward, it is also the source. Backward, the sources are attention's
// three gradients.
struct Rotary {
  int64_t rows, groups;
  bool bfloat16;
  int64_t length, query_heads, key_heads, width;
  bool inverse;
  HeadStrides q_strides, k_strides, v_strides;
  const void *q, *k;
  const void* v;           // optional: without it, the values in `packed` are left alone
  const float *cos, *sin;  // [length][width / 2], or null to pack without turning
  void* packed;
  BiasGradient bias;  // of the projection that made `packed`; it needs v
};

// The cross-entropy of logits whose columns are split over ranks. A row with a negative target has none.
struct CrossEntropy {
  enum Step : int {
    kSummarise,      // logits to this rank's `summaries`
    kCombine,        // all ranks' `summaries` to `log_sums` and `losses`
    kDifferentiate,  // overwrites the logits with their gradient, given the losses' in `losses`
                     // and, unless `summaries` is null, that of `log_sums` in it
  };
  enum Summary : int { kLogSum, kSum, kPicked, kSummaries };

  int64_t rows;
  bool bfloat16;
  int step;
  int64_t columns, first_id, ids;  // the columns from `ids` on are padding
  int64_t vocabulary, ranks;
  float label_smoothing, z_loss;
  void* logits;
  const int64_t* targets;
  float* summaries;  // [ranks][kSummaries][rows], or [rows] in kDifferentiate
  float *log_sums, *losses;
};

template <class Visit>
static void with_element_type(bool bfloat16, Visit visit) {
  return bfloat16 ? visit(BFloat16{}) : visit(float{});
}

template <int kValue>
struct Constant {
  static constexpr int value = kValue;
};

// Calls visit(Constant<kind>{}, Constant<backward>{}).
template <class Visit>
static void with_variant(const Activation& call, Visit visit) {
  auto in_direction = [&](auto kind) {
    return call.grad_out ? visit(kind, Constant<true>{}) : visit(kind, Constant<false>{});
  };
  if (call.kind == Activation::kGelu) return in_direction(Constant<Activation::kGelu>{});
  if (call.kind == Activation::kGeluTanh) return in_direction(Constant<Activation::kGeluTanh>{});
  if (call.kind == Activation::kRelu) return in_direction(Constant<Activation::kRelu>{});
  return in_direction(Constant<Activation::kSwiglu>{});
}

}  // namespace megadeep
