// The forward pass over one row, for the CUDA kernel and for its C++ twin.
//
// A Row stands for the workers that share a row: a block's threads, or the lanes of a CPU's vector.
//   each(body)          calls body(at) for each of this worker's packs of columns, whose type is Values
//   load, parameter, store, drop     move or change the pack at `at`
//   within(at, values)  zeroes the lanes that lie beyond the row
//   hold(number)        gives room for a row, with get(at) and set(at, values)
//   fold(values)        gives a Sum, and total(sum) and totals(sum, sum) add those up over the workers
//   leads()             is true for one worker
#pragma once

#include "../dropout.h"
#include "call.h"

namespace megadeep::streams {

struct Pair {
  float first, second;
};

MEGADEEP_INLINE Dropout dropout_of(const Numbers& numbers, const int64_t* row_keys) {
  return {row_keys, numbers.dropout_site, numbers.dropout_threshold, numbers.dropout_scale};
}

template <class Row, class At>
MEGADEEP_INLINE auto scale_and_shift(const Half& half, int64_t offset, At at, typename Row::Values values) {
  values = values * Row::parameter(half.weight + offset, at);
  return half.bias ? values + Row::parameter(half.bias + offset, at) : values;
}

// Fills `held` with source(at), and measures it. LayerNorm centres before it squares, and corrects the rough
// mean by what is left, so a large mean costs no precision.
template <class Row, class Source>
MEGADEEP_INLINE RowStats hold_and_measure(const Row& row, const Numbers& numbers, typename Row::Held& held,
                                          Source source) {
  const float per_column = 1.0f / float(numbers.width);
  typename Row::Sum first{}, sum{}, squares{};
  row.each([&](auto at) {
    const auto values = source(at);
    held.set(at, values);
    first += Row::fold(numbers.rms ? values * values : values);
  });
  const float rough = Row::total(first) * per_column;
  if (numbers.rms) return {0.0f, Row::inverse_root(rough + numbers.eps)};

  row.each([&](auto at) {
    const auto centred = Row::within(at, held.get(at) - rough);
    sum += Row::fold(centred);
    squares += Row::fold(centred * centred);
  });
  const Pair moments = Row::totals(sum, squares);
  const float correction = moments.first * per_column;
  const float variance = moments.second * per_column - correction * correction;
  return {rough + correction, Row::inverse_root((variance < 0.0f ? 0.0f : variance) + numbers.eps)};
}

template <class Element, class Row>
MEGADEEP_INLINE void forward_row(const Row& row, const Forward& call, int64_t number) {
  using Values = typename Row::Values;
  const Numbers& numbers = call.numbers;
  const Half &write = call.write, &read = call.read;
  const int64_t start = number * numbers.width;
  auto update = row.hold(0), mixed = row.hold(1), sum = row.hold(2);

  if (write.shares) {
    const Dropout dropout = dropout_of(numbers, call.row_keys);
    const RowSeed seed = row_seed(dropout, number);
    row.each([&](auto at) {
      Values values = Row::load(static_cast<const Element*>(call.branch) + start, at);
      if (call.branch_bias) values = values + Row::parameter(call.branch_bias, at);
      values = Row::drop(dropout, seed, at, values);
      update.set(at, values);
      if (write.saved) Row::store(static_cast<Element*>(write.saved) + start, at, values);
    });
  }

  for (int64_t stream = 0; stream < numbers.streams; ++stream) {
    const int64_t index = number * numbers.streams + stream, offset = index * numbers.width;
    const float written = write.shares ? write.shares[stream] : 0.0f;
    const float taken = read.shares ? read.shares[stream] : 0.0f;
    auto updated = [&](auto at) {
      const Values x = Row::load(call.x + offset, at);
      return write.shares ? x * numbers.alpha + update.get(at) * written : x;
    };
    auto finish = [&](auto at, const Values& x) {
      if (write.shares) Row::store(call.out + offset, at, x);
      if (call.copy) Row::store(static_cast<Element*>(call.copy) + offset, at, x);
      if (read.shares) mixed.set(at, stream ? mixed.get(at) + x * taken : x * taken);
    };
    if (!write.weight) {
      row.each([&](auto at) { finish(at, updated(at)); });
      continue;
    }
    const RowStats stats = hold_and_measure(row, numbers, sum, updated);
    if (write.stats && Row::leads()) write.stats[index] = stats;
    row.each([&](auto at) {
      const Values normalized = (sum.get(at) - stats.mean) * stats.inverse_std;
      finish(at, scale_and_shift<Row>(write, stream * numbers.width, at, normalized));
    });
  }

  if (!read.shares) return;
  Element* const result = static_cast<Element*>(call.mixed) + start;
  if (!read.weight) return row.each([&](auto at) { Row::store(result, at, mixed.get(at)); });
  const RowStats stats = hold_and_measure(row, numbers, sum, [&](auto at) { return mixed.get(at); });
  if (read.stats && Row::leads()) read.stats[number] = stats;
  row.each([&](auto at) {
    const Values normalized = (sum.get(at) - stats.mean) * stats.inverse_std;
    if (read.saved) Row::store(static_cast<Element*>(read.saved) + start, at, normalized);
    Row::store(result, at, scale_and_shift<Row>(read, 0, at, normalized));
  });
}

}  // namespace megadeep::streams
