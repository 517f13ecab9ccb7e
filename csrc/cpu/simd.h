// Vectors of floats as wide as the compiler's flags allow, loaded from and stored to any element type.
#pragma once

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "../dropout.h"

#define MEGADEEP_INLINE_LAMBDA __attribute__((always_inline))

namespace megadeep::cpu {
namespace {  // Internal linkage, so that the linker cannot swap in another instruction set's copy.

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Shorts __attribute__((vector_size(2 * kLanes)));

MEGADEEP_INLINE Words lane_numbers() {
  constexpr uint32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  Words numbers;
  __builtin_memcpy(&numbers, kNumbers, sizeof numbers);
  return numbers;
}

// `mask` comes from a comparison: each lane is all ones or all zeros.
MEGADEEP_INLINE Floats zero_unless(Ints mask, Floats values) { return Floats(Ints(values) & mask); }
MEGADEEP_INLINE Words choose(Ints mask, Words yes, Words no) {
  return (yes & Words(mask)) | (no & ~Words(mask));
}

#if defined(__AVX512F__)

MEGADEEP_INLINE Words widen(Shorts shorts) { return Words(_mm512_cvtepu16_epi32(__m256i(shorts))); }
MEGADEEP_INLINE Shorts narrow(Words words) { return Shorts(_mm512_cvtepi32_epi16(__m512i(words))); }
MEGADEEP_INLINE Floats from_float16(Shorts bits) { return _mm512_cvtph_ps(__m256i(bits)); }
MEGADEEP_INLINE Shorts to_float16(Floats values) {
  return Shorts(_mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}
MEGADEEP_INLINE float sum_lanes(Floats values) { return _mm512_reduce_add_ps(values); }

#elif defined(__AVX2__)

MEGADEEP_INLINE Words widen(Shorts shorts) { return Words(_mm256_cvtepu16_epi32(__m128i(shorts))); }
MEGADEEP_INLINE Shorts narrow(Words words) {
  return Shorts(
      _mm_packus_epi32(_mm256_castsi256_si128(__m256i(words)), _mm256_extracti128_si256(__m256i(words), 1)));
}
MEGADEEP_INLINE Floats from_float16(Shorts bits) { return _mm256_cvtph_ps(__m128i(bits)); }
MEGADEEP_INLINE Shorts to_float16(Floats values) {
  return Shorts(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}
MEGADEEP_INLINE float sum_lanes(Floats values) {
  __m128 sums = _mm256_castps256_ps128(values) + _mm256_extractf128_ps(values, 1);
  sums += _mm_movehl_ps(sums, sums);
  return sums[0] + sums[1];
}

#else

MEGADEEP_INLINE Words widen(Shorts shorts) { return __builtin_convertvector(shorts, Words); }
MEGADEEP_INLINE Shorts narrow(Words words) { return __builtin_convertvector(words, Shorts); }
MEGADEEP_INLINE float sum_lanes(Floats values) { return (values[0] + values[2]) + (values[1] + values[3]); }

#if defined(__aarch64__)

MEGADEEP_INLINE Floats from_float16(Shorts bits) { return Floats(vcvt_f32_f16(float16x4_t(bits))); }
MEGADEEP_INLINE Shorts to_float16(Floats values) { return Shorts(vcvt_f16_f32(float32x4_t(values))); }

#else

constexpr uint32_t kExponentBiasGap = (127 - 15) << 23;

MEGADEEP_INLINE Floats from_float16(Shorts bits) {
  const Words magnitude = widen(bits) & 0x7FFF;
  const Words normal = (magnitude << 13) + kExponentBiasGap;
  const Words subnormal = Words(__builtin_convertvector(Ints(magnitude), Floats) * 0x1p-24f);
  const Words finite = choose(magnitude < 0x0400, subnormal, normal);
  return Floats(choose(magnitude < 0x7C00, finite, normal | 0x7F800000) | ((widen(bits) & 0x8000) << 16));
}

MEGADEEP_INLINE Shorts to_float16(Floats values) {
  const Words magnitude = Words(values) & 0x7FFFFFFF;
  const Words normal = (magnitude - kExponentBiasGap + 0x0FFF + ((magnitude >> 13) & 1)) >> 13;
  // The last bit of 0.5f is worth 2^-24, so the addition rounds to a float16 subnormal.
  const Words subnormal = Words(Floats(magnitude) + 0.5f) - 0x3F000000;
  const Words finite = choose(Floats(magnitude) < 0x1p-14f, subnormal, normal);
  const Words infinity_or_nan = 0x7C00 | (Words(values != values) & 0x0200);
  return narrow(choose(Floats(magnitude) < 0x1p16f, finite, infinity_or_nan) |
                ((Words(values) >> 16) & 0x8000));
}

#endif
#endif

MEGADEEP_INLINE Floats from_bfloat16(Shorts bits) { return Floats(widen(bits) << 16); }

MEGADEEP_INLINE Shorts to_bfloat16(Floats values) {
  const Words nearest_even = Words(values) + 0x7FFF + ((Words(values) >> 16) & 1);
  // Rounding could carry a NaN into a number; all ones is a NaN.
  return narrow((nearest_even | Words(values != values)) >> 16);
}

MEGADEEP_INLINE Floats drop(const Dropout& dropout, RowSeed seed, int64_t column, Floats values) {
  if (!dropout.row_keys) return values;
  const Ints draws = Ints(draw(seed, lane_numbers() + uint32_t(column)));
  return zero_unless(draws >= int32_t(dropout.threshold), values * dropout.scale);
}

// The columns that one vector covers: all its lanes, or the few that end a row.
struct Whole {
  int64_t column;
  static constexpr int count = kLanes;
};
struct Tail {
  int64_t column;
  int count;
};

template <class Body>
MEGADEEP_INLINE void for_each_span(int64_t begin, int64_t end, Body body) {
  int64_t column = begin;
  for (; column + kLanes <= end; column += kLanes) body(Whole{column});
  if (column < end) body(Tail{column, int(end - column)});
}

MEGADEEP_INLINE Floats within(Whole, Floats values) { return values; }
MEGADEEP_INLINE Floats within(Tail span, Floats values) {
  return zero_unless(Ints(lane_numbers()) < span.count, values);
}

// Lanes past the span read as zero.
template <class Vector, class Element, class Span>
MEGADEEP_INLINE Vector load_bits(const Element* row, Span span) {
  Vector bits{};
  __builtin_memcpy(&bits, row + span.column, span.count * sizeof(Element));
  return bits;
}

template <class Vector, class Element, class Span>
MEGADEEP_INLINE void store_bits(Element* row, Span span, Vector bits) {
  __builtin_memcpy(row + span.column, &bits, span.count * sizeof(Element));
}

template <class Span>
MEGADEEP_INLINE Floats load(const float* row, Span span) {
  return load_bits<Floats>(row, span);
}
template <class Span>
MEGADEEP_INLINE Floats load(const BFloat16* row, Span span) {
  return from_bfloat16(load_bits<Shorts>(row, span));
}
template <class Span>
MEGADEEP_INLINE Floats load(const Float16* row, Span span) {
  return from_float16(load_bits<Shorts>(row, span));
}

template <class Span>
MEGADEEP_INLINE void store(float* row, Span span, Floats values) {
  store_bits(row, span, values);
}
template <class Span>
MEGADEEP_INLINE void store(BFloat16* row, Span span, Floats values) {
  store_bits(row, span, to_bfloat16(values));
}
template <class Span>
MEGADEEP_INLINE void store(Float16* row, Span span, Floats values) {
  store_bits(row, span, to_float16(values));
}

}  // namespace
}  // namespace megadeep::cpu
