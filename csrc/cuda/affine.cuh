#pragma once

#include "tiles.cuh"

namespace megadeep::cuda {

template <class Element, int kLanes>
static __global__ void __launch_bounds__(kWarp* kTileWarps) affine_tiles(const Affine call) {
  const int64_t column = pack_of_thread() * kLanes;
  if (column >= call.width) return;
  const Pack<kLanes> weight = load_parameter<kLanes>(call.weight, column);
  const Pack<kLanes> bias = load_parameter<kLanes>(call.bias, column);
  for_each_row_of_group(call.rows, [&](int64_t row) {
    const int64_t offset = row * call.width + column;
    const Pack<kLanes> normalized = load<kLanes>(static_cast<const Element*>(call.normalized) + offset);
    store(static_cast<Element*>(call.out) + offset, normalized * weight + bias);
  });
}

}  // namespace megadeep::cuda
