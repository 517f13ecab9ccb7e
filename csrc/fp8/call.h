// One call of each kernel that casts to FP8, as every device receives it. megadeep/ops/fp8/formulas.py is the
// definition.
//
// Buffers are contiguous and start on a multiple of 16 bytes, and every width is a multiple of 16.
#pragma once

#include "../elementwise.h"

namespace megadeep::fp8 {

// Casts `count` matrices of [rows][width] by rows or, if `transposed`, by columns into [width][rows].
struct Cast {
  int64_t count, rows, width;
  bool transposed;
  const BFloat16* x;
  const int64_t* offsets;  // [count]: where each matrix starts in x; optional for a single one
  Fp8Rows out;             // the matrices, back to back
};

// An activation in bf16 that also casts what the next GEMM reads. Forward, that is the output, which is not
// written in bf16. Backward, it is `grad_x`.
struct Activate {
  Activation plain;
  Fp8Rows out;
};

// Values times their scales, which bf16 holds exactly. With it, a CPU emulates an FP8 GEMM.
struct Widen {
  int64_t rows, width;
  Fp8Rows x;
  BFloat16* out;
};

}  // namespace megadeep::fp8
