// The C++ twins of csrc/cuda/fp8.cu, for one thread's range of rows.
#pragma once

#include "../fp8/call.h"
#include "rows.h"

namespace megadeep::cpu {

struct Fp8Kernels {
  void (*cast)(const fp8::Cast&, RowRange);  // of all the results' rows
  void (*widen)(const fp8::Widen&, RowRange);
};

// setup.py compiles fp8.cpp once for each of these that the platform has.
extern const Fp8Kernels kBaselineFp8, kAvx2Fp8, kAvx512Fp8;

}  // namespace megadeep::cpu
