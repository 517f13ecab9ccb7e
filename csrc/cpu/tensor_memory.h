// Uninitialised CPU tensors, handed to PyTorch through DLPack. megadeep/ops/backends/cpu/memory.py says why.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <new>
#include <optional>
#include <vector>

#include "blocks.h"

namespace megadeep::cpu {

// The layout of DLPack's DLManagedTensor, and behind it what this tensor owns.
struct ExportedTensor {
  void* data = nullptr;
  int32_t device_type = 1, device_index = 0;  // the CPU
  int32_t dimensions = 0;
  uint8_t type_code = 0, type_bits = 0;
  uint16_t type_lanes = 1;
  int64_t* shape = nullptr;
  int64_t* strides = nullptr;  // contiguous
  uint64_t byte_offset = 0;
  void* manager = nullptr;
  void (*deleter)(ExportedTensor*) = [](ExportedTensor* tensor) { delete tensor; };

  std::vector<int64_t> sizes;
  void* from_malloc = nullptr;
  std::optional<Block> block;

  ~ExportedTensor() { std::free(from_malloc); }

  void allocate(bool recycled) {
    constexpr uintptr_t kAlignment = 64;
    shape = sizes.data(), dimensions = sizes.size();
    size_t bytes = type_bits / 8;
    for (const int64_t size : sizes) bytes *= size;
    if (recycled) {
      data = block.emplace(bytes).data();
      return;
    }
    if (!(from_malloc = std::malloc(bytes + kAlignment))) throw std::bad_alloc();
    data = reinterpret_cast<void*>((uintptr_t(from_malloc) + kAlignment) & ~(kAlignment - 1));
  }
};

}  // namespace megadeep::cpu
