// GELU(x) = x * cdf(x). Its slope needs the same exponential, so backward recomputes the output for nothing.
#pragma once

#include "branches.h"
#include "exponential.h"

namespace megadeep::cpu {
namespace {

template <class Element, bool kBackward>
void gelu_of(const Gelu call, int64_t begin, int64_t end) {
  for_each_span(begin, end, [&](auto span) MEGADEEP_INLINE_LAMBDA {
    const Floats x = load(static_cast<const Element*>(call.x), span);
    const Floats bell = power_of_two(x * x * (-0.5f * kLog2E));
    // Abramowitz and Stegun 26.2.17, divided by sqrt(2 pi): the tail is within 7.5e-8.
    const Floats t = 1.0f / (1.0f + 0.2316419f * Floats(Words(x) & 0x7FFFFFFF));
    const Floats series =
        0.127414796f + t * (-0.142248368f + t * (0.710706871f + t * (-0.726576013f + t * 0.530702714f)));
    const Floats tail = bell * t * series;
    const Floats cdf = x < 0.0f ? tail : 1.0f - tail;
    store(static_cast<Element*>(call.out), span, x * cdf);
    if constexpr (kBackward) {
      Element* grad = static_cast<Element*>(call.grad);
      store(grad, span, load(grad, span) * (cdf + 0.3989422804f * x * bell));
    }
  });
}

void gelu(const Gelu& call, int64_t begin, int64_t end) {
  if (call.bfloat16)
    return (call.grad ? gelu_of<BFloat16, true> : gelu_of<BFloat16, false>)(call, begin, end);
  return (call.grad ? gelu_of<float, true> : gelu_of<float, false>)(call, begin, end);
}

}  // namespace
}  // namespace megadeep::cpu
