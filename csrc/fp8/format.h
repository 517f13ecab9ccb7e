// The e4m3 format and its row scales, on the bits of floats. `Words` is uint32_t or a vector of them.
#pragma once

#include <cstring>

#include "../dropout.h"

namespace megadeep::fp8 {

constexpr uint32_t kMagnitude = 0x7FFFFFFF, kInfinity = 0x7F800000;
constexpr uint32_t kExponentBiasGap = (127 - 7) << 23;

template <class To, class From>
MEGADEEP_INLINE To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

struct Scale {
  float value, inverse;
};

// `largest` is the bits of a row's largest magnitude. As an integer, a NaN is larger than any number.
MEGADEEP_INLINE Scale scale_of(uint32_t largest) {
  if (largest >= kInfinity) return {same_bits<float>(kMagnitude), same_bits<float>(kMagnitude)};
  // The largest value is 1.75 * 2^8, so a mantissa above 1.75 carries into the exponent.
  const int fitting = int((largest + 0x1FFFFF) >> 23) - 127 - 8, exponent = fitting < -100 ? -100 : fitting;
  return {same_bits<float>(uint32_t(127 + exponent) << 23), same_bits<float>(uint32_t(127 - exponent) << 23)};
}

// Rounds to the nearest even value, and saturates. The result is in each word's lowest byte.
template <class Words, class Number>
MEGADEEP_INLINE Words encode(Number x) {
  const Words bits = same_bits<Words>(x), magnitude = bits & kMagnitude;
  const Words normal = (magnitude - kExponentBiasGap + 0x7FFFF + ((magnitude >> 20) & 1)) >> 20;
  // The last bit of 2^14 is worth 2^-9, so the addition rounds to a subnormal.
  const Words subnormal = same_bits<Words>(same_bits<Number>(magnitude) + 0x1p14f) & 0xF;
  const Words finite = magnitude < (121u << 23) ? subnormal : normal < 0x7E ? normal : Words{} + 0x7E;
  return (magnitude > kInfinity ? Words{} + 0x7F : finite) | ((bits >> 24) & 0x80);
}

}  // namespace megadeep::fp8
