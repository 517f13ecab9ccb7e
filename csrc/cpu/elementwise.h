// The C++ twins of csrc/cuda/elementwise.cu, for one thread's range of rows.
#pragma once

#include "../elementwise.h"
#include "rows.h"

namespace megadeep::cpu {

// `sums` is optional. The rows' share of the bias's gradient is added to it.
struct ElementwiseKernels {
  void (*activation)(const Activation&, RowRange, float* sums);
  void (*affine)(const Affine&, RowRange);
  void (*rotary)(const Rotary&, RowRange, float* sums);
  void (*cross_entropy)(const CrossEntropy&, RowRange);
};

// setup.py compiles elementwise.cpp once for each of these that the platform has.
extern const ElementwiseKernels kBaselineElementwise, kAvx2Elementwise, kAvx512Elementwise;

}  // namespace megadeep::cpu
