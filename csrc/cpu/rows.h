// The kernels that one thread runs on a range of rows.
#pragma once

#include "../problem.h"

namespace megadeep::cpu {

struct RowRange {
  int64_t begin;
  int64_t end;
};

// `scratch` holds one row of floats. Backward adds the rows' parameter gradients to `sums`,
// [kParameters][width].
struct RowKernels {
  void (*forward)(const Problem&, const ForwardBuffers&, RowRange, float* scratch);
  void (*backward)(const Problem&, const BackwardBuffers&, RowRange, float* scratch, float* sums);
};

// setup.py compiles rows.cpp once for each of these that the platform has.
extern const RowKernels kBaselineRows, kAvx2Rows, kAvx512Rows;

}  // namespace megadeep::cpu
