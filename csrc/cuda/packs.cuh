// A thread's packs of adjacent columns: where they lie, and how they move between memory and fp32 registers.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstring>

#include "../dropout.h"
#include "shape.h"

namespace megadeep::cuda {

template <int kLanes>
struct Pack {
  float lanes[kLanes];
};

// Applies `function` lane by lane.
template <class Function, int kLanes, class... Others>
MEGADEEP_INLINE Pack<kLanes> map(Function function, const Pack<kLanes>& first, const Others&... others) {
  Pack<kLanes> result;
#pragma unroll
  for (int lane = 0; lane < kLanes; ++lane)
    result.lanes[lane] = function(first.lanes[lane], others.lanes[lane]...);
  return result;
}

template <int kLanes>
MEGADEEP_INLINE Pack<kLanes> operator+(const Pack<kLanes>& left, const Pack<kLanes>& right) {
  return map([](float a, float b) { return a + b; }, left, right);
}
template <int kLanes>
MEGADEEP_INLINE Pack<kLanes> operator*(const Pack<kLanes>& left, const Pack<kLanes>& right) {
  return map([](float a, float b) { return a * b; }, left, right);
}
template <int kLanes>
MEGADEEP_INLINE Pack<kLanes> operator-(const Pack<kLanes>& pack, float offset) {
  return map([offset](float value) { return value - offset; }, pack);
}
template <int kLanes>
MEGADEEP_INLINE Pack<kLanes> operator*(const Pack<kLanes>& pack, float factor) {
  return map([factor](float value) { return value * factor; }, pack);
}

template <int kLanes>
MEGADEEP_INLINE float sum_lanes(const Pack<kLanes>& pack) {
  float sum = pack.lanes[0];
#pragma unroll
  for (int lane = 1; lane < kLanes; ++lane) sum += pack.lanes[lane];
  return sum;
}

MEGADEEP_INLINE float widen(float value) { return value; }
MEGADEEP_INLINE float widen(BFloat16 value) { return __bfloat162float(__ushort_as_bfloat16(value.bits)); }
MEGADEEP_INLINE float widen(Float16 value) { return __half2float(__ushort_as_half(value.bits)); }

MEGADEEP_INLINE void round_into(float& target, float value) { target = value; }
MEGADEEP_INLINE void round_into(BFloat16& target, float value) {
  target.bits = __bfloat16_as_ushort(__float2bfloat16_rn(value));
}
MEGADEEP_INLINE void round_into(Float16& target, float value) {
  target.bits = __half_as_ushort(__float2half_rn(value));
}

// A pack of several lanes moves in 16-byte pieces, so its address must be a multiple of 16.
template <int kLanes, class Element>
MEGADEEP_INLINE Pack<kLanes> load(const Element* address) {
  Element elements[kLanes];
  if constexpr (kLanes == 1) {
    elements[0] = *address;
  } else {
    uint4 pieces[sizeof elements / sizeof(uint4)];
#pragma unroll
    for (unsigned piece = 0; piece < sizeof elements / sizeof(uint4); ++piece) {
      pieces[piece] = reinterpret_cast<const uint4*>(address)[piece];
    }
    memcpy(elements, pieces, sizeof elements);
  }
  Pack<kLanes> pack;
#pragma unroll
  for (int lane = 0; lane < kLanes; ++lane) pack.lanes[lane] = widen(elements[lane]);
  return pack;
}

template <int kLanes, class Element>
MEGADEEP_INLINE void store(Element* address, const Pack<kLanes>& pack) {
  Element elements[kLanes];
#pragma unroll
  for (int lane = 0; lane < kLanes; ++lane) round_into(elements[lane], pack.lanes[lane]);
  if constexpr (kLanes == 1) {
    *address = elements[0];
  } else {
    uint4 pieces[sizeof elements / sizeof(uint4)];
    memcpy(pieces, elements, sizeof elements);
#pragma unroll
    for (unsigned piece = 0; piece < sizeof elements / sizeof(uint4); ++piece) {
      reinterpret_cast<uint4*>(address)[piece] = pieces[piece];
    }
  }
}

// Parameters are often views into a flat buffer. Their alignment must not cost the rows their wide loads.
template <int kLanes>
MEGADEEP_INLINE Pack<kLanes> load_parameter(const float* parameter, int64_t column) {
  if constexpr (kLanes > 1) {
    if (reinterpret_cast<uintptr_t>(parameter) % sizeof(uint4) == 0) return load<kLanes>(parameter + column);
  }
  Pack<kLanes> pack;
#pragma unroll
  for (int lane = 0; lane < kLanes; ++lane) pack.lanes[lane] = parameter[column + lane];
  return pack;
}

MEGADEEP_INLINE float invertible(float weight) {
  return fabsf(weight) < kLeastWeight ? kLeastWeight : weight;
}

template <int kLanes>
MEGADEEP_INLINE Pack<kLanes> drop(const Dropout& dropout, RowSeed seed, int64_t column, Pack<kLanes> pack) {
  if (!dropout.row_keys) return pack;
#pragma unroll
  for (int lane = 0; lane < kLanes; ++lane) {
    const bool kept = draw(seed, uint32_t(column) + lane) >= dropout.threshold;
    pack.lanes[lane] = kept ? pack.lanes[lane] * dropout.scale : 0.0f;
  }
  return pack;
}

// Calls body(slot, column) for this thread's packs of a row. Neighbouring threads get neighbouring packs.
template <class Layout, class Body>
MEGADEEP_INLINE void for_each_pack(int64_t width, Body body) {
  if constexpr (Layout::kHeld) {
#pragma unroll
    for (int slot = 0; slot < Layout::kPacks; ++slot) {
      int column = (slot * blockDim.x + threadIdx.x) * Layout::kLanes;
      // Hides that the column is the same in every row. Otherwise the compiler hoists each address and hash
      // that depends on it out of the loop over rows, and runs out of registers.
      asm volatile("" : "+r"(column));
      if (column < int(width)) body(slot, column);
    }
  } else {
    for (int64_t pack = threadIdx.x; pack * Layout::kLanes < width; pack += blockDim.x)
      body(0, pack * Layout::kLanes);
  }
}

// Calls body(row) for this thread's rows. All the threads of a row take the same turns.
template <class Body>
MEGADEEP_INLINE void for_each_row(int64_t rows, Body body) {
  const int64_t stride = int64_t{gridDim.x} * blockDim.y;
  for (int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y; row < rows; row += stride) body(row);
}

}  // namespace megadeep::cuda
