// As much of CUDA as csrc/cuda uses, on the CPU. Blocks run one after another, and their threads are fibers.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __syncthreads() emulator::wait_for_block(__FILE__, __LINE__)

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

// The undefined-behaviour sanitizer checks this alignment, as a GPU does.
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

inline dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
void wait_for_block(const char* file, int line);
uint64_t exchange_in_warp(uint64_t bits, int lane_xor);
void run_grid(dim3 grid, dim3 block, const std::function<void()>& kernel);
}  // namespace emulator

template <class Value>
Value __shfl_xor_sync(unsigned, Value value, int lane_xor) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = emulator::exchange_in_warp(bits, lane_xor);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}
inline void __syncwarp() { emulator::exchange_in_warp(0, 0); }

// One thread runs at a time, so these are atomic.
inline void atomicOr(unsigned* word, unsigned bits) { *word |= bits; }
inline void atomicAdd(unsigned long long* total, unsigned long long term) { *total += term; }

inline int __popc(unsigned word) { return __builtin_popcount(word); }
inline float __fmul_rn(float left, float right) { return left * right; }
inline float __fdividef(float left, float right) { return left / right; }
#define __expf expf
inline float rsqrtf(float value) noexcept { return 1.0f / std::sqrt(value); }

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount };
struct cudaFuncAttributes {};
using cudaStream_t = struct Stream*;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration argument"; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }

// Few multiprocessors, so that even small cases give a block several rows. One of them is left spare.
inline cudaError_t cudaDeviceGetAttribute(int* multiprocessors, cudaDeviceAttr, int) {
  *multiprocessors = 4;
  return cudaSuccess;
}

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel*) {
  return cudaSuccess;
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments... arguments) {
  const dim3 grid = config->gridDim, block = config->blockDim;
  const unsigned threads = block.x * block.y;
  if (grid.x == 0 || grid.x > INT32_MAX || grid.y == 0 || grid.y > 65535 || threads == 0 || threads > 1024) {
    return cudaErrorInvalidConfiguration;
  }
  emulator::run_grid(grid, block, [&] { kernel(arguments...); });
  return cudaSuccess;
}
