// The backward pass over a group of rows, for the CUDA kernel and for its C++ twin. forward.h describes a
// Row. Here it also has tally(floats) and set_tally(floats, sum), for this worker's own Sum in memory.
#pragma once

#include "forward.h"

namespace megadeep::streams {

// A group's sums of the parameters' gradients. Each worker touches only its own floats, so none has to wait.
template <class Row>
struct GroupSums {
  const Row& row;
  const Backward& call;
  const Workspace& space;
  float* memory;

  MEGADEEP_METHOD void clear() const {
    const Numbers& numbers = call.numbers;
    MEGADEEP_UNROLL
    for (int kind = 0; kind < kWrite; ++kind) {
      for (int64_t offset = 0; call.totals[kind] && offset < space.lengths[kind]; offset += numbers.width)
        row.each(
            [&](auto at) { Row::store(memory + space.starts[kind] + offset, at, typename Row::Values{}); });
    }
    for (int64_t index = 0; index < 2 * numbers.streams; ++index)
      Row::set_tally(tally_of(kWrite, index), typename Row::Sum{});
  }

  template <class At>
  MEGADEEP_METHOD void add(Gradient kind, int64_t offset, At at, const typename Row::Values& values) const {
    float* const sums = memory + space.starts[kind] + offset;
    if (call.totals[kind]) Row::store(sums, at, Row::load(sums, at) + values);
  }

  // A share's gradient is a sum over the columns too. The workers' parts are joined once, by finish().
  MEGADEEP_METHOD void add_to_share(Gradient kind, int64_t stream, const typename Row::Sum& part) const {
    Row::set_tally(tally_of(kind, stream), Row::tally(tally_of(kind, stream)) + part);
  }

  MEGADEEP_METHOD void finish() const {
    for (int64_t stream = 0; stream < call.numbers.streams; ++stream) {
      const Pair sums =
          Row::totals(Row::tally(tally_of(kWrite, stream)), Row::tally(tally_of(kRead, stream)));
      if (!Row::leads()) continue;
      memory[space.starts[kWrite] + stream] = sums.first;
      memory[space.starts[kRead] + stream] = sums.second;
    }
  }

  MEGADEEP_METHOD float* tally_of(Gradient kind, int64_t stream) const {
    return memory + space.tallies + ((kind - kWrite) * call.numbers.streams + stream) * space.tally_floats;
  }
};

// The means of a normalised row's gradient, and of that times the row: what a norm takes out of a gradient.
template <class Row>
MEGADEEP_INLINE Pair projections(const Numbers& numbers, typename Row::Sum sum, typename Row::Sum dot) {
  const Pair totals = numbers.rms ? Pair{0.0f, Row::total(dot)} : Row::totals(sum, dot);
  const float per_column = 1.0f / float(numbers.width);
  return {totals.first * per_column, totals.second * per_column};
}

// What one write did to one stream of a row.
struct Written {
  float share;
  RowStats stats;
};

MEGADEEP_INLINE Written written_by(const Half& write, int64_t stream, int64_t index) {
  return {write.shares ? write.shares[stream] : 0.0f,
          write.weight ? write.stats[index] : RowStats{0.0f, 1.0f}};
}

// Puts the gradient of the streams' weighted sum into `grad`.
template <class Element, class Row>
MEGADEEP_INLINE void differentiate_read(const GroupSums<Row>& sums, int64_t number,
                                        typename Row::Held& grad) {
  const Backward& call = sums.call;
  const Element* const upstream = static_cast<const Element*>(call.grad_mixed) + number * call.numbers.width;
  if (!call.read.weight) return sums.row.each([&](auto at) { grad.set(at, Row::load(upstream, at)); });

  const Element* const saved = static_cast<const Element*>(call.read.saved) + number * call.numbers.width;
  typename Row::Sum sum{}, dot{};
  sums.row.each([&](auto at) {
    const auto of_output = Row::load(upstream, at), normalized = Row::load(saved, at);
    sums.add(kReadWeight, 0, at, of_output * normalized);
    sums.add(kReadBias, 0, at, of_output);
    const auto of_normalized = of_output * Row::parameter(call.read.weight, at);
    grad.set(at, of_normalized);
    sum += Row::fold(of_normalized);
    dot += Row::fold(of_normalized * normalized);
  });
  const Pair through = projections<Row>(call.numbers, sum, dot);
  const float inverse_std = call.read.stats[number].inverse_std;
  sums.row.each([&](auto at) {
    grad.set(at, (grad.get(at) - through.first + Row::load(saved, at) * -through.second) * inverse_std);
  });
}

template <class Element, class Row>
MEGADEEP_INLINE void backward_row(const GroupSums<Row>& sums, int64_t number) {
  using Values = typename Row::Values;
  const Row& row = sums.row;
  const Backward& call = sums.call;
  const Numbers& numbers = call.numbers;
  const Half &write = call.write, &read = call.read;
  const int64_t start = number * numbers.width;
  auto of_mixed = row.hold(0), of_update = row.hold(1), of_stream = row.hold(2), normalized = row.hold(3);
  auto update_of = [&](const Half& half, auto at) {
    return Row::load(static_cast<const Element*>(half.saved) + start, at);
  };
  if (read.shares) differentiate_read<Element>(sums, number, of_mixed);

  for (int64_t stream = 0; stream < numbers.streams; ++stream) {
    const int64_t index = number * numbers.streams + stream;
    const int64_t offset = index * numbers.width, own = stream * numbers.width;
    const Written first = written_by(call.earlier[0], stream, index);
    const Written second = written_by(call.earlier[1], stream, index),
                  last = written_by(write, stream, index);
    const float taken = read.shares ? read.shares[stream] : 0.0f;
    typename Row::Sum sum{}, dot{}, of_taken{}, of_written{};

    row.each([&](auto at) {
      Values x{}, unscaled{};
      auto repeat = [&](const Half& half, const Written& written) {
        if (!half.shares) return;
        x = x * numbers.alpha + update_of(half, at) * written.share;
        if (!half.weight) return;
        unscaled = (x - written.stats.mean) * written.stats.inverse_std;
        x = scale_and_shift<Row>(half, own, at, unscaled);
      };
      Values grad = Row::load(call.grad_out + offset, at);
      if (call.entered) {
        x = Row::load(static_cast<const Element*>(call.entered) + offset, at);
        repeat(call.earlier[0], first), repeat(call.earlier[1], second), repeat(write, last);
      }
      if (read.shares) {
        grad = grad + of_mixed.get(at) * taken;
        of_taken += Row::fold(of_mixed.get(at) * x);
      }
      if (write.weight) {
        sums.add(kWeight, own, at, grad * unscaled);
        sums.add(kBias, own, at, grad);
        grad = grad * Row::parameter(write.weight + own, at);
        sum += Row::fold(grad);
        dot += Row::fold(grad * unscaled);
        normalized.set(at, unscaled);
      }
      of_stream.set(at, grad);
    });
    if (read.shares) sums.add_to_share(kRead, stream, of_taken);

    const Pair through = write.weight ? projections<Row>(numbers, sum, dot) : Pair{};
    row.each([&](auto at) {
      Values grad = of_stream.get(at);
      if (write.weight)
        grad = (grad - through.first + normalized.get(at) * -through.second) * last.stats.inverse_std;
      if (write.shares) {
        of_written += Row::fold(grad * update_of(write, at));
        of_update.set(at, stream ? of_update.get(at) + grad * last.share : grad * last.share);
        grad = grad * numbers.alpha;
      }
      if (call.grad_x) Row::store(call.grad_x + offset, at, grad);
    });
    if (write.shares) sums.add_to_share(kWrite, stream, of_written);
  }

  if (!write.shares) return;
  const Dropout dropout = dropout_of(numbers, call.row_keys);
  const RowSeed seed = row_seed(dropout, number);
  row.each([&](auto at) {
    const Values grad = Row::drop(dropout, seed, at, of_update.get(at));
    Row::store(static_cast<Element*>(call.grad_branch) + start, at, grad);
    sums.add(kBranchBias, 0, at, grad);
  });
}

// The rows from `first` up to `end`, `step` apart. Their sums are left in `memory`, which `space` lays out.
template <class Element, class Row>
MEGADEEP_INLINE void backward_group(const Row& row, const Backward& call, const Workspace& space,
                                    float* memory, int64_t first, int64_t end, int64_t step) {
  const GroupSums<Row> sums{row, call, space, memory};
  sums.clear();
  for (int64_t number = first; number < end; number += step) backward_row<Element>(sums, number);
  sums.finish();
}

}  // namespace megadeep::streams
