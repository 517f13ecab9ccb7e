// The Math of ../formulas.h, by the special function unit: exact functions would outlast the loads.
#pragma once

#include <cuda_runtime.h>

#include "../formulas.h"

namespace megadeep::cuda {

struct Math {
  MEGADEEP_INLINE float magnitude(float x) { return fabsf(x); }
  MEGADEEP_INLINE float reciprocal(float x) { return __fdividef(1.0f, x); }
  MEGADEEP_INLINE float exp(float x, float factor = 1.0f) { return __expf(x * factor); }
};

}  // namespace megadeep::cuda
