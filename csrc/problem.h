// One call of the fused op, as every device's kernels receive it.
//
//   residual rule:  out = N(alpha * x + drop(branch + branch_bias))
//   skip rule:      out = alpha * N(x) + drop(branch + branch_bias)
//
// Buffers are contiguous and aligned to their element only. Python has checked their shapes and dtypes.
#pragma once

#include <cstdint>

namespace megadeep {

// Raise this, and its twin in megadeep/ops/native.py, when the arguments or their meaning change.
constexpr int kInterfaceVersion = 12;

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

// The operand of an FP8 GEMM. Each row of e4m3 values stands for itself times its scale.
struct Fp8Rows {
  uint8_t* values;
  float* scales;
};

// The dtype of the stream, then of the branch.
enum class Dtypes : int { kF32F32, kF32BF16, kF32F16, kBF16BF16, kF16F16 };

struct Dropout {
  const int64_t* row_keys;  // [rows], or null for no dropout
  int64_t site;
  uint32_t threshold;  // an element is kept if its 24-bit draw is at least this
  float scale;
};

struct Problem {
  int64_t rows;
  int64_t width;
  Dtypes dtypes;
  bool skip_rule;
  bool rms;  // RMSNorm: the mean is taken to be zero
  float alpha;
  float eps;
  Dropout dropout;
  bool narrow_saved;  // `normalized` has the branch's dtype
  bool saves_output;  // `saved` is the output, which backward divides by the weight: residual rule, no bias
  bool accumulate;    // backward adds to the parameters' gradients
};

// With `saves_output`, a smaller weight counts as this one, so that none erases the normalised value from the
// output. What it adds to the output is far below fp32's rounding of the stream.
constexpr float kLeastWeight = 0x1p-40f;

struct RowStats {
  float mean;
  float inverse_std;
};

struct ForwardBuffers {
  const void* x;
  const void* branch;
  const float* weight;
  const float* bias;         // optional
  const float* branch_bias;  // optional
  void* out;
  void* copy;        // optional: out in the branch's dtype
  void* normalized;  // optional, for backward: the norm's output before weight and bias
  RowStats* stats;   // optional, for backward
  Fp8Rows cast;      // optional: of `copy`, which is then bf16
};

struct BackwardBuffers {
  const void* grad_out;
  const void* grad_copy;  // optional
  const void* saved;      // x under the skip rule, else `normalized` or the output
  const RowStats* stats;
  const float* weight;
  void* grad_x;
  void* grad_branch;  // optional
  float* grad_weight;
  float* grad_bias;         // optional
  float* grad_branch_bias;  // optional
  Fp8Rows cast;             // optional: of `grad_branch`, which is then bf16
};

// Parameter gradients are summed in two stages. The first writes [groups of rows][kParameters][width].
enum Parameter : int { kWeight, kBias, kBranchBias, kParameters };

// Calls visit(Stream{}, Branch{}) with the element types that `dtypes` names.
template <class Visit>
static void with_element_types(Dtypes dtypes, Visit visit) {
  switch (dtypes) {
    case Dtypes::kF32F32:
      return visit(float{}, float{});
    case Dtypes::kF32BF16:
      return visit(float{}, BFloat16{});
    case Dtypes::kF32F16:
      return visit(float{}, Float16{});
    case Dtypes::kBF16BF16:
      return visit(BFloat16{}, BFloat16{});
    case Dtypes::kF16F16:
      return visit(Float16{}, Float16{});
  }
}

}  // namespace megadeep
