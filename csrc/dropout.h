// The dropout mask as a function of (row key, site, column). megadeep/ops/dropout.py is the definition.
#pragma once

#include "problem.h"

// Static, because the CPU kernels compile this header once per instruction set.
#ifdef __CUDACC__
#define MEGADEEP_METHOD __device__ __forceinline__
#define MEGADEEP_UNROLL _Pragma("unroll")
#else
#define MEGADEEP_METHOD inline __attribute__((always_inline))
#define MEGADEEP_UNROLL
#endif
#define MEGADEEP_INLINE static MEGADEEP_METHOD

namespace megadeep {

struct RowSeed {
  uint32_t low;
  uint32_t high;
};

// Output number `site` of SplitMix64, seeded with the row's key.
MEGADEEP_INLINE RowSeed row_seed(const Dropout& dropout, int64_t row) {
  if (!dropout.row_keys) return {0, 0};
  uint64_t state = uint64_t(dropout.row_keys[row]) + (uint64_t(dropout.site) + 1) * 0x9E3779B97F4A7C15ull;
  state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9ull;
  state = (state ^ (state >> 27)) * 0x94D049BB133111EBull;
  state ^= state >> 31;
  return {uint32_t(state), uint32_t(state >> 32)};
}

// 24 uniform bits for each column. `Words` is uint32_t or a vector of them.
template <class Words>
MEGADEEP_INLINE Words draw(RowSeed seed, Words columns) {
  Words state = columns * 0x9E3779B9u + seed.low;
  state = ((state ^ (state >> 16)) * 0x21F0AAADu) ^ seed.high;
  state = (state ^ (state >> 15)) * 0x735A2D97u;
  return state >> 8;
}

}  // namespace megadeep
