// Two bf16 numbers in a word, the first in its low half: neighbours along the depth of a product.
// Processors with bf16 instructions multiply such pairs in the time of one fp32 number.
#pragma once

#include "simd.h"

namespace megadeep::cpu {
namespace {

#if defined(__AVX512BF16__)
constexpr bool kHasPairInstructions = true;
#else
constexpr bool kHasPairInstructions = false;
#endif

// Each lane of `sums` gains the two products of the pair at `left` with that lane's pair.
MEGADEEP_INLINE Floats add_pair_products(Floats sums, const float* left, Floats right) {
  uint32_t word;
  __builtin_memcpy(&word, left, sizeof word);
  const Words pair = Words{} + word;
#if defined(__AVX512BF16__)
  return _mm512_dpbf16_ps(sums, __m512bh(right), __m512bh(pair));
#else
  sums += Floats(pair & 0xFFFF0000) * Floats(Words(right) & 0xFFFF0000);
  return sums + Floats(pair << 16) * Floats(Words(right) << 16);
#endif
}

// As to_bfloat16, but subnormal numbers may become zero, as they do in the products.
MEGADEEP_INLINE Shorts to_factors(Floats values) {
#if defined(__AVX512BF16__)
  return Shorts(_mm512_cvtneps_pbh(values));
#else
  return to_bfloat16(values);
#endif
}

MEGADEEP_INLINE Words bfloat16_words(const BFloat16* row, Whole span) {
  return widen(load_bits<Shorts>(row, span));
}
MEGADEEP_INLINE Words bfloat16_words(const float* row, Whole span) {
  return widen(to_factors(load(row, span)));
}

}  // namespace
}  // namespace megadeep::cpu
