// Routing in three launches, and the logits' gradient. A warp works on one token at a time.
//
// The places are a stable counting sort. A choice's place is the sum of three counts: of the rows of lower
// experts, of its expert's rows in earlier chunks of tokens, and of those that come before it in its chunk.
#pragma once

#include "../experts/gating.h"
#include "packs.cuh"

namespace megadeep::cuda {

constexpr unsigned kAllLanes = 0xFFFFFFFFu;
constexpr int kChunkWarps = kMaxThreads / kWarp;

// The Team of ../experts/gating.h. Blocks are kWarp wide.
template <int slots>
struct Warp {
  static constexpr int kSlots = slots;

  template <class Body>
  MEGADEEP_INLINE void each(int count, Body body) {
    for (int index = threadIdx.x; index < count; index += kWarp) body(index);
  }
  template <class Body>
  MEGADEEP_INLINE void each_held(int count, Body body) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const int index = slot * kWarp + threadIdx.x;
      if (index < count) body(slot, index);
    }
  }
  MEGADEEP_INLINE bool owns(int index) { return index % kWarp == int(threadIdx.x); }

  template <class Value, class Join>
  MEGADEEP_INLINE Value reduce(Value value, Join join) {
#pragma unroll
    for (int distance = kWarp / 2; distance > 0; distance /= 2)
      value = join(value, __shfl_xor_sync(kAllLanes, value, distance));
    return value;
  }
  MEGADEEP_INLINE float sum(float value) {
    return reduce(value, [](float a, float b) { return a + b; });
  }
  template <class Value>
  MEGADEEP_INLINE Value most(Value value) {
    return reduce(value, [](Value a, Value b) { return a > b ? a : b; });
  }
  MEGADEEP_INLINE void wait() { __syncwarp(); }
};

// One warp writes the sum of the counts before each count, perhaps in place, and returns the sum of all.
MEGADEEP_INLINE int32_t sum_up(const int32_t* counts, int64_t length, int32_t* before) {
  const int64_t each = (length + kWarp - 1) / kWarp, begin = threadIdx.x * each;
  const int64_t end = begin + each < length ? begin + each : length;
  int32_t total = 0, running = 0;
  for (int64_t index = begin; index < end; ++index) total += counts[index];
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const int32_t other = __shfl_xor_sync(kAllLanes, total, distance);
    if (threadIdx.x & distance) running += other;
    total += other;
  }
  for (int64_t index = begin; index < end; ++index) {
    const int32_t count = counts[index];
    before[index] = running;
    running += count;
  }
  return total;
}

// A block takes one chunk of tokens. It leaves each choice's rank within the chunk in `places`.
template <int kSlots>
__global__ void __launch_bounds__(kMaxThreads, kSlots <= 8 ? 2 : 1)
    choose_in_chunks(const experts::Route call) {
  __shared__ unsigned choosers[experts::kMostExperts], counted;  // with a bit for each token
  const int count = call.gating.experts, active = call.gating.active;
  const int thread = threadIdx.y * kWarp + threadIdx.x;
  const int64_t first = int64_t{blockIdx.x} * experts::kChunkTokens;
  auto each_token = [&](auto body) {
    for (int bit = threadIdx.y; bit < experts::kChunkTokens && first + bit < call.gating.tokens;
         bit += kChunkWarps)
      body(first + bit, 1u << bit);
  };

  for (int expert = thread; expert < count; expert += kMaxThreads) choosers[expert] = 0;
  if (thread == 0) counted = 0;
  __syncthreads();  // the bits are cleared
  each_token([&](int64_t token, unsigned bit) {
    experts::route_token<Warp<kSlots>>(call, token);
    Warp<kSlots>::each(active, [&](int at) { atomicOr(&choosers[call.chosen[token * active + at]], bit); });
    if (threadIdx.x == 0 && call.loads && call.counted[token]) atomicOr(&counted, bit);
  });
  __syncthreads();  // every token's bits are set
  each_token([&](int64_t token, unsigned bit) {
    Warp<kSlots>::each(active, [&](int at) {
      call.places[token * active + at] = __popc(choosers[call.chosen[token * active + at]] & (bit - 1));
    });
  });
  for (int expert = thread; expert < count; expert += kMaxThreads) {
    call.counts[count + int64_t{expert} * gridDim.x + blockIdx.x] = __popc(choosers[expert]);
    if (const unsigned long long load = __popc(choosers[expert] & counted))
      atomicAdd(reinterpret_cast<unsigned long long*>(call.loads + expert), load);
  }
}

// A block is one warp, and takes one expert.
__global__ void __launch_bounds__(kWarp) sum_over_chunks(const experts::Route call, int64_t chunks) {
  int32_t* counts = call.counts + call.gating.experts + blockIdx.x * chunks;
  const int32_t total = sum_up(counts, chunks, counts);
  if (threadIdx.x == 0) call.counts[blockIdx.x] = total;
}

// A thread takes one choice. Each block sums over the experts for itself, which is cheaper than a launch.
__global__ void __launch_bounds__(kMaxThreads) place_choices(const experts::Route call, int64_t chunks) {
  __shared__ int32_t starts[experts::kMostExperts];
  const int count = call.gating.experts;
  if (threadIdx.x < kWarp) sum_up(call.counts, count, starts);
  __syncthreads();  // the experts' starts are written
  for (int expert = threadIdx.x; blockIdx.x == 0 && expert < count; expert += kMaxThreads)
    call.ends[expert] = starts[expert] + call.counts[expert];
  const int64_t choice = int64_t{blockIdx.x} * kMaxThreads + threadIdx.x;
  if (choice >= call.gating.tokens * call.gating.active) return;
  const int64_t expert = call.chosen[choice], chunk = choice / (call.gating.active * experts::kChunkTokens);
  call.places[choice] += starts[expert] + call.counts[count + expert * chunks + chunk];
}

__global__ void __launch_bounds__(kMaxThreads) differentiate_gates(const experts::LogitsGradient call) {
  for_each_row(call.gating.tokens,
               [&](int64_t token) { experts::differentiate_token<Warp<1>>(call, token); });
}

}  // namespace megadeep::cuda
