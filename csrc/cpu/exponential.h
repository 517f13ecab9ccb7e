#pragma once

#include "simd.h"

namespace megadeep::cpu {
namespace {

constexpr float kLog2E = 1.4426950409f;

// 2^x for x <= 0, within 2e-7 of it. Below 2^-100 it is zero, so that no slow subnormal follows. NaN stays.
MEGADEEP_INLINE Floats power_of_two(Floats x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // leaves the biased exponent in the sum's last bits
  const Floats rounded = x + kRounder;
  const Floats rest = x - (rounded - kRounder);
  Floats series = 1.3333558146e-3f + rest * 1.5403530393e-4f;  // ln(2)^k / k!
  series = 9.6181291076e-3f + rest * series;
  series = 5.5504108665e-2f + rest * series;
  series = 2.4022650696e-1f + rest * series;
  series = 6.9314718056e-1f + rest * series;
  return zero_unless(~(x < -100.0f), (1.0f + rest * series) * Floats(Words(rounded) << 23));
}

}  // namespace
}  // namespace megadeep::cpu
