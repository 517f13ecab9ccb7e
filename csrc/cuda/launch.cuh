// Launches go through cudaLaunchKernelEx, not <<< >>>: it returns each launch's own status, and it keeps the
// sources plain C++, which the tests compile against an emulator.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <initializer_list>
#include <stdexcept>
#include <string>

#include "../elementwise.h"
#include "shape.h"

namespace megadeep::cuda {

inline void check(cudaError_t status, const char* action) {
  if (status != cudaSuccess)
    throw std::runtime_error(std::string(action) + " failed: " + cudaGetErrorString(status));
}

// This module has a CUDA runtime of its own, and autograd calls it from threads that it has not seen before.
inline void use_device(int device) { check(cudaSetDevice(device), "selecting the CUDA device"); }

template <class... Parameters, class... Arguments>
void launch(const char* action, void (*kernel)(Parameters...), dim3 grid, dim3 block, void* stream,
            const Arguments&... arguments) {
  cudaLaunchConfig_t config{};
  config.gridDim = grid;
  config.blockDim = block;
  config.stream = static_cast<cudaStream_t>(stream);
  check(cudaLaunchKernelEx(&config, kernel, arguments...), action);
}

inline bool all_aligned(std::initializer_list<const void*> buffers) {
  for (const void* buffer : buffers) {
    if (reinterpret_cast<uintptr_t>(buffer) % sizeof(uint4) != 0) return false;
  }
  return true;
}

// Calls visit(Element{}, Constant<lanes>{}). `wide` says that packs of 16 bytes fit every buffer.
template <class Visit>
void with_packs(bool bfloat16, bool wide, Visit visit) {
  with_element_type(bfloat16, [&](auto element) {
    return wide ? visit(element, Constant<kVectorLanes>{}) : visit(element, Constant<1>{});
  });
}

}  // namespace megadeep::cuda
