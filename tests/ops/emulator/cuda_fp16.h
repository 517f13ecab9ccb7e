#pragma once

#include <cstdint>

#ifdef __aarch64__
using NativeHalf = __fp16;
#else
using NativeHalf = _Float16;
#endif

inline uint16_t __ushort_as_half(uint16_t bits) { return bits; }
inline uint16_t __half_as_ushort(uint16_t bits) { return bits; }
inline float __half2float(uint16_t bits) { return __builtin_bit_cast(NativeHalf, bits); }
inline uint16_t __float2half_rn(float value) { return __builtin_bit_cast(uint16_t, NativeHalf(value)); }
