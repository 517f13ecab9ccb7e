// The Math of ../formulas.h, by the special function unit: exact functions would cost more than the memory does.
#pragma once

#include "../formulas.h"
#include "packs.cuh"

namespace megadeep::cuda {

struct Math {
  MEGADEEP_INLINE float magnitude(float x) { return fabsf(x); }
  MEGADEEP_INLINE float reciprocal(float x) { return __fdividef(1.0f, x); }
  MEGADEEP_INLINE float exp(float x) { return __expf(x); }
};

}  // namespace megadeep::cuda
