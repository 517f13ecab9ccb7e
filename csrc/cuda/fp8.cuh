// Casts a row to FP8, in the kernel that has just computed it.
#pragma once

#include <cuda_runtime.h>
#ifdef __NVCC__
#include <cuda_fp8.h>
#endif

#include "../fp8/format.h"
#include "reduce.cuh"

namespace megadeep::cuda {

// Compares bits, since fmaxf would drop a NaN.
MEGADEEP_INLINE float larger_magnitude(float largest, float value) {
  const uint32_t old = fp8::same_bits<uint32_t>(largest);
  const uint32_t magnitude = fp8::same_bits<uint32_t>(value) & fp8::kMagnitude;
  return fp8::same_bits<float>(magnitude > old ? magnitude : old);
}

// Every cast starts from bf16 values, so a row gets the same bits whichever kernel casts it.
template <int kLanes>
MEGADEEP_INLINE Pack<kLanes> as_bfloat16(const Pack<kLanes>& pack) {
  auto rounded = [](float value) {
    BFloat16 narrow;
    round_into(narrow, value);
    return widen(narrow);
  };
  return map(rounded, pack);
}

MEGADEEP_INLINE uint32_t encode_pair(float low, float high) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  return __nv_cvt_float2_to_fp8x2(make_float2(low, high), __NV_SATFINITE, __NV_E4M3);
#else  // An sm_89 GPU also runs the code for sm_80, which has no such instruction.
  return fp8::encode<uint32_t>(low) | fp8::encode<uint32_t>(high) << 8;
#endif
}

template <int kLanes>
MEGADEEP_INLINE void store_fp8(uint8_t* address, const Pack<kLanes>& pack) {
  if constexpr (kLanes == 1) {
    *address = uint8_t(encode_pair(pack.lanes[0], 0.0f));
  } else {
    uint64_t bytes = 0;
#pragma unroll
    for (int lane = 0; lane < kLanes; lane += 2)
      bytes |= uint64_t{encode_pair(pack.lanes[lane], pack.lanes[lane + 1])} << (8 * lane);
    *reinterpret_cast<uint64_t*>(address) = bytes;
  }
}

template <int kLanes>
MEGADEEP_INLINE float largest_of(float largest, const Pack<kLanes>& pack) {
#pragma unroll
  for (int lane = 0; lane < kLanes; ++lane) largest = larger_magnitude(largest, pack.lanes[lane]);
  return largest;
}

// From each thread's largest magnitude: writes the row's scale, and returns its inverse to all its threads.
MEGADEEP_INLINE float settle_scale(float largest, const Fp8Rows& out, int64_t row) {
  const Pack<1> of_row =
      reduce_over_row(Pack<1>{largest}, [](float a, float b) { return larger_magnitude(a, b); });
  const fp8::Scale scale = fp8::scale_of(fp8::same_bits<uint32_t>(as_bfloat16(of_row).lanes[0]));
  if (threadIdx.x == 0) out.scales[row] = scale.value;
  return scale.inverse;
}

// values_at(slot, column) gives this thread's packs. Every thread of the row must call this.
template <class Layout, class Values>
MEGADEEP_INLINE void cast_row(const Fp8Rows& out, int64_t row, int64_t width, Values values_at) {
  float largest = 0.0f;
  for_each_pack<Layout>(
      width, [&](int slot, int64_t column) { largest = largest_of(largest, values_at(slot, column)); });
  const float inverse = settle_scale(largest, out, row);
  for_each_pack<Layout>(width, [&](int slot, int64_t column) {
    store_fp8(out.values + row * width + column, as_bfloat16(values_at(slot, column)) * inverse);
  });
}

}  // namespace megadeep::cuda
