#pragma once

#include "math.cuh"
#include "tiles.cuh"

namespace megadeep::cuda {

template <class Element, int kLanes, int kKind, bool kBackward>
static __global__ void __launch_bounds__(kWarp* kTileWarps) activate_tiles(const Activation call) {
  using Values = Pack<kLanes>;
  constexpr bool kGated = kKind == Activation::kSwiglu;
  const int64_t column = pack_of_thread() * kLanes, gates = kGated ? call.width : 0;
  const int64_t x_width = gates + call.width;
  const bool has_columns = column < call.width;

  Values up_sums{}, sums{};
  for_each_row_of_group(has_columns ? call.rows : 0, [&](int64_t row) {
    const int64_t in_x = row * x_width + column, in_out = row * call.width + column;
    // All loads come before the first store, which the compiler must assume to overlap them.
    const Values x = load<kLanes>(static_cast<const Element*>(call.x) + in_x + gates);
    Values up{}, grad{}, value, slope;
    if (kGated) up = load<kLanes>(static_cast<const Element*>(call.x) + in_x);
    if (kBackward) grad = load<kLanes>(static_cast<const Element*>(call.grad_out) + in_out);
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) {
      const WithSlope<float> result = activate<kKind, Math>(x.lanes[lane]);
      value.lanes[lane] = result.value, slope.lanes[lane] = result.slope;
    }
    store(static_cast<Element*>(call.out) + in_out, kGated ? value * up : value);
    if (kBackward && kGated) {
      store(static_cast<Element*>(call.grad_x) + in_x, grad * value);
      up_sums = up_sums + grad * value;
      grad = grad * up;
    }
    if (kBackward) {
      store(static_cast<Element*>(call.grad_x) + in_x + gates, grad * slope);
      sums = sums + grad * slope;
    }
  });

  if (kBackward && call.bias.total) {
    if (kGated) write_partials(call.bias, x_width, column, has_columns, up_sums);
    write_partials(call.bias, x_width, gates + column, has_columns, sums);
  }
}

}  // namespace megadeep::cuda
