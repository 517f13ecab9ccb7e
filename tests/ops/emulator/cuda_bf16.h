#pragma once

#include <cstdint>
#include <cstring>

inline uint16_t __ushort_as_bfloat16(uint16_t bits) { return bits; }
inline uint16_t __bfloat16_as_ushort(uint16_t bits) { return bits; }

inline float __bfloat162float(uint16_t bits) {
  const uint32_t word = uint32_t{bits} << 16;
  float value;
  std::memcpy(&value, &word, sizeof value);
  return value;
}

inline uint16_t __float2bfloat16_rn(float value) {
  uint32_t word;
  std::memcpy(&word, &value, sizeof word);
  return value != value ? 0x7FFF : (word + 0x7FFF + ((word >> 16) & 1)) >> 16;
}
