// Python's tuples of numbers and addresses, as the kernels' structs. megadeep/ops/launch.py packs them.
#pragma once

#include <array>
#include <stdexcept>
#include <tuple>

#include "problem.h"

namespace megadeep {

using ProblemTuple = std::tuple<int64_t, int64_t, int, bool, bool, float, float, uintptr_t, int64_t, uint32_t, float>;
using ForwardAddresses = std::array<uintptr_t, 9>;
using BackwardAddresses = std::array<uintptr_t, 10>;

// Converts to a pointer of any type. Zero stands for an absent buffer.
struct Address {
  uintptr_t value;

  template <class T>
  operator T*() const {
    return reinterpret_cast<T*>(value);
  }
};

// A tensor may have a shape and no memory, as PyTorch's symbolic zeros do.
inline void require_memory(const Problem& problem, std::initializer_list<const void*> buffers) {
  for (const void* buffer : buffers) {
    if (!buffer && problem.rows > 0) throw std::invalid_argument("the fused op was given a tensor without memory");
  }
}

inline Problem unpack(const ProblemTuple& fields) {
  const auto [rows, width, dtypes, skip_rule, rms, alpha, eps, row_keys, site, threshold, scale] = fields;
  return {rows, width, Dtypes(dtypes), skip_rule, rms, alpha, eps, {Address{row_keys}, site, threshold, scale}};
}

inline ForwardBuffers unpack(const Problem& problem, const ForwardAddresses& addresses) {
  const auto buffers = std::apply([](auto... each) { return ForwardBuffers{Address{each}...}; }, addresses);
  require_memory(problem, {buffers.x, buffers.branch, buffers.weight, buffers.out});
  return buffers;
}

inline BackwardBuffers unpack(const Problem& problem, const BackwardAddresses& addresses) {
  const auto buffers = std::apply([](auto... each) { return BackwardBuffers{Address{each}...}; }, addresses);
  require_memory(problem, {buffers.grad_out, buffers.saved, buffers.stats, buffers.weight, buffers.grad_x});
  return buffers;
}

}  // namespace megadeep
