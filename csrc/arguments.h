// Python's numbers and addresses, as the kernels' structs. megadeep/ops/fused_norm/launch.py,
// megadeep/ops/elementwise/, megadeep/ops/streams/, megadeep/ops/experts/ and megadeep/ops/fp8/ pack them.
#pragma once

#include <array>
#include <stdexcept>
#include <tuple>

#include "elementwise.h"
#include "experts/call.h"
#include "fp8/call.h"
#include "problem.h"
#include "streams/call.h"

namespace megadeep {

using ProblemTuple =
    std::tuple<int64_t, int64_t, int, bool, bool, float, float, int64_t, uint32_t, float, bool, bool, bool>;

// The dropout's row keys, then the fields of ForwardBuffers or BackwardBuffers.
using ForwardAddresses = std::array<uintptr_t, 12>;
using BackwardAddresses = std::array<uintptr_t, 13>;

// Converts to a pointer of any type. Zero stands for an absent buffer.
struct Address {
  uintptr_t value;

  template <class T>
  operator T*() const {
    return reinterpret_cast<T*>(value);
  }
};

template <class Buffers>
struct Call {
  Problem problem;
  Buffers buffers;
};

template <class Buffers, class Addresses>
Call<Buffers> unpack(const ProblemTuple& fields, const Addresses& addresses) {
  const auto [rows, width, dtypes, skip_rule, rms, alpha, eps, site, threshold, scale, narrow_saved,
              saves_output, accumulate] = fields;
  const Dropout dropout{Address{addresses[0]}, site, threshold, scale};
  return {{rows, width, Dtypes(dtypes), skip_rule, rms, alpha, eps, dropout, narrow_saved, saves_output,
           accumulate},
          std::apply([](uintptr_t, auto... buffers) { return Buffers{Address{buffers}...}; }, addresses)};
}

// A tensor may have a shape and no memory, as PyTorch's symbolic zeros do.
inline void require_memory(const Problem& problem, std::initializer_list<const void*> buffers) {
  for (const void* buffer : buffers) {
    if (!buffer && problem.rows > 0)
      throw std::invalid_argument("the fused op was given a tensor without memory");
  }
}

inline Call<ForwardBuffers> forward_call(const ProblemTuple& fields, const ForwardAddresses& addresses) {
  const auto [problem, buffers] = unpack<ForwardBuffers>(fields, addresses);
  require_memory(problem, {buffers.x, buffers.branch, buffers.weight, buffers.out});
  return {problem, buffers};
}

inline Call<BackwardBuffers> backward_call(const ProblemTuple& fields, const BackwardAddresses& addresses) {
  const auto [problem, buffers] = unpack<BackwardBuffers>(fields, addresses);
  require_memory(problem, {buffers.grad_out, buffers.saved, buffers.stats, buffers.weight, buffers.grad_x});
  return {problem, buffers};
}

// Each other call is its numbers and then its buffers, in the order in which it declares them.
template <class Struct, size_t kBuffers, class... Fields>
struct Signature {
  using Numbers = std::tuple<Fields...>;
  using Addresses = std::array<uintptr_t, kBuffers>;

  static Struct unpack(const Numbers& numbers, const Addresses& addresses) {
    auto join = [&](auto... number) {
      return std::apply([&](auto... address) { return Struct{number..., Address{address}...}; }, addresses);
    };
    return std::apply(join, numbers);
  }
};

using Size = int64_t;
using ActivationSignature = Signature<Activation, 6, Size, Size, bool, int, Size>;
using AffineSignature = Signature<Affine, 4, Size, Size, bool, Size>;
using RotarySignature = Signature<Rotary, 8, Size, Size, bool, Size, Size, Size, Size, bool,  //
                                  Size, Size, Size, Size, Size, Size, Size, Size, Size>;
using CrossEntropySignature =
    Signature<CrossEntropy, 5, Size, bool, int, Size, Size, Size, Size, Size, float, float>;
template <class Call, size_t kBuffers>
using StreamsSignature =
    Signature<Call, kBuffers, Size, Size, Size, bool, bool, float, float, Size, uint32_t, float>;
using StreamsForwardSignature = StreamsSignature<streams::Forward, 17>;
using StreamsBackwardSignature = StreamsSignature<streams::Backward, 33>;
using RouteSignature = Signature<experts::Route, 9, Size, int, int, bool, bool, float>;
using LogitsGradientSignature = Signature<experts::LogitsGradient, 5, Size, int, int, bool, bool, float>;
using ScatterSignature = Signature<experts::Scatter, 3, Size, int, Size, bool>;
using GatherSignature = Signature<experts::Gather, 5, Size, int, Size, bool>;
using GatherGradientsSignature = Signature<experts::GatherGradients, 6, Size, int, Size, bool>;
using AddUsedSignature = Signature<experts::AddUsed, 3, Size, Size>;
using Fp8CastSignature = Signature<fp8::Cast, 4, Size, Size, Size, bool>;
using Fp8ActivationSignature = Signature<fp8::Activate, 8, Size, Size, bool, int, Size>;
using Fp8WidenSignature = Signature<fp8::Widen, 3, Size, Size>;

}  // namespace megadeep
