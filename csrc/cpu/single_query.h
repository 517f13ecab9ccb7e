// Attention for one query, as generation asks for it. The keys and values are read where they lie.
#pragma once

#include "branches.h"
#include "exponential.h"

namespace megadeep::cpu {
namespace {

// `weights` holds a number for each key, and `sums` whole vectors for a head's width.
template <class Element>
void attend_single_query(const Attention& shape, const AttentionBuffers& buffers, int64_t sequence,
                         int64_t head, float* weights, float* sums) {
  const int64_t width = shape.width, key_head = head / (shape.heads / shape.key_heads);
  const Element* q = static_cast<const Element*>(buffers.q) + sequence * shape.q_stride + head * width;
  const Element* k = static_cast<const Element*>(buffers.kv) + sequence * shape.keys * shape.kv_stride +
                     shape.kv_column + key_head * width;
  const Element* v = k + shape.key_heads * width;
  const Element* mask = static_cast<const Element*>(buffers.mask);

  const float scale = 1.0f / __builtin_sqrtf(float(width));
  float largest = -__builtin_inff();
  for (int64_t key = 0; key < shape.keys; ++key) {
    Floats products{};
    for_each_span(0, width, [&](auto span) MEGADEEP_INLINE_LAMBDA {
      products += load(q, span) * load(k + key * shape.kv_stride, span);
    });
    const float term = mask ? load(mask, Tail{sequence * shape.keys + key, 1})[0] : 0.0f;
    weights[key] = (sum_lanes(products) * scale + term) * kLog2E;
    largest = weights[key] > largest ? weights[key] : largest;
  }
  Floats total{};
  for_each_span(0, shape.keys, [&](auto span) MEGADEEP_INLINE_LAMBDA {
    const Floats numerators = within(span, power_of_two(load(weights, span) - largest));
    store(weights, span, numerators);
    total += numerators;
  });

  for (int64_t column = 0; column < width; column += kLanes) store(sums, Whole{column}, Floats{});
  for (int64_t key = 0; key < shape.keys; ++key) {
    for_each_span(0, width, [&](auto span) MEGADEEP_INLINE_LAMBDA {
      const Whole whole{span.column};
      store(sums, whole, load(sums, whole) + weights[key] * load(v + key * shape.kv_stride, span));
    });
  }
  Element* out = static_cast<Element*>(buffers.out) + (sequence * shape.heads + head) * width;
  const float inverse_total = 1.0f / sum_lanes(total);
  for_each_span(0, width, [&](auto span) MEGADEEP_INLINE_LAMBDA {
    store(out, span, load(sums, Whole{span.column}) * inverse_total);
  });
}

}  // namespace
}  // namespace megadeep::cpu
