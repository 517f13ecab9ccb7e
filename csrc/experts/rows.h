// Moves one token's rows to the experts and back, for the CUDA kernels and their C++ twins.
//
// A Row stands for the workers that share a row, as in ../streams/forward.h. Here it needs only `each`, which
// takes the width, and `load`, `store`, `fold`, `total` and `leads`.
#pragma once

#include "../dropout.h"
#include "call.h"

namespace megadeep::experts {

template <class Element, class Row>
MEGADEEP_INLINE void move_row(const Scatter& call, int64_t token) {
  const int64_t width = call.shape.width;
  const int32_t* places = call.places + token * call.shape.active;
  Row::each(width, [&](auto at) {
    const auto values = Row::load(static_cast<const Element*>(call.x) + token * width, at);
    for (int choice = 0; choice < call.shape.active; ++choice)
      Row::store(static_cast<Element*>(call.rows) + places[choice] * width, at, values);
  });
}

template <class Element, class Row>
MEGADEEP_INLINE void move_row(const Gather& call, int64_t token) {
  const int64_t width = call.shape.width, first = token * call.shape.active;
  Row::each(width, [&](auto at) {
    typename Row::Values total{};
#ifdef __CUDA_ARCH__
#pragma unroll 4  // so that several loads are in flight
#endif
    for (int choice = 0; choice < call.shape.active; ++choice) {
      const Element* row = static_cast<const Element*>(call.rows) + call.places[first + choice] * width;
      total = total + Row::load(row, at) * (call.gates ? call.gates[first + choice] : 1.0f);
    }
    if (call.onto) total = total + Row::load(static_cast<const Element*>(call.onto) + token * width, at);
    Row::store(static_cast<Element*>(call.out) + token * width, at, total);
  });
}

// This one takes a choice and not a token, so that its workers have only one sum to join.
template <class Element, class Row>
MEGADEEP_INLINE void move_row(const GatherGradients& call, int64_t choice) {
  const int64_t width = call.shape.width, start = call.places[choice] * width;
  const Element* grad = static_cast<const Element*>(call.grad) + choice / call.shape.active * width;
  const float gate = call.gates[choice];
  typename Row::Sum sum{};
  Row::each(width, [&](auto at) {
    const auto values = Row::load(grad, at);
    sum += Row::fold(values * Row::load(static_cast<const Element*>(call.rows) + start, at));
    Row::store(static_cast<Element*>(call.of_rows) + start, at, values * gate);
  });
  const float of_gate = Row::total(sum);
  if (Row::leads()) call.of_gates[choice] = of_gate;
}

MEGADEEP_INLINE bool has_rows(const AddUsed& call, int64_t expert) {
  return call.ends[expert] > (expert ? call.ends[expert - 1] : 0);
}

template <class Row, class At>
MEGADEEP_INLINE void add_terms(const AddUsed& call, int64_t expert, At at) {
  float* totals = call.totals + expert * call.width;
  Row::store(totals, at, Row::load(totals, at) + Row::load(call.terms + expert * call.width, at));
}

}  // namespace megadeep::experts
