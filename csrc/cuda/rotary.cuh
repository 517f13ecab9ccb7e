#pragma once

#include "math.cuh"
#include "tiles.cuh"

namespace megadeep::cuda {

// A thread has a pack in the first half of a head, and its partner in the second. It reads both before it
// writes either, so the source may be `packed` itself. A head of odd width, which cannot turn, ends unpaired.
template <class Element, int kLanes>
static __global__ void __launch_bounds__(kWarp* kTileWarps) rotate_tiles(const Rotary call) {
  using Values = Pack<kLanes>;
  const int half = int(call.width + 1) / 2, packs_per_head = half / kLanes;
  const int head = int(pack_of_thread()) / packs_per_head;
  const int channel = int(pack_of_thread()) % packs_per_head * kLanes;
  const int64_t turning = call.query_heads + call.key_heads, all = turning + call.key_heads;
  const int64_t column = head * call.width + channel, row_width = all * call.width;
  const bool has_first = head < (call.v ? all : turning);
  const bool has_second = has_first && half + channel < call.width;
  const bool turns = call.cos && head < turning;
  const HeadSource<Element> source = source_of<Element>(call, has_first ? head : 0);

  Values first_sums{}, second_sums{};
  for_each_row_of_group(has_first ? call.rows : 0, [&](int64_t row) {
    const int64_t sequence = uint32_t(row) / uint32_t(call.length), token = row - sequence * call.length;
    const Element* from =
        source.start + sequence * source.batch_stride + token * source.token_stride + channel;
    Values first = load<kLanes>(from), second{};
    if (has_second) second = load<kLanes>(from + half);
    if (turns) {
      const Values cos = load<kLanes>(call.cos + token * half + channel);
      const Values sin = load<kLanes>(call.sin + token * half + channel) * (call.inverse ? -1.0f : 1.0f);
      const Values turned = first * cos + second * sin * -1.0f;
      second = second * cos + first * sin;
      first = turned;
    }
    Element* to = static_cast<Element*>(call.packed) + row * row_width + column;
    store(to, first);
    if (has_second) store(to + half, second);
    first_sums = first_sums + first, second_sums = second_sums + second;
  });

  if (call.bias.total) {
    write_partials(call.bias, row_width, column, has_first, first_sums);
    write_partials(call.bias, row_width, column + half, has_second, second_sums);
  }
}

}  // namespace megadeep::cuda
