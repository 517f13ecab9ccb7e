// The casts to FP8 that are kernels of their own, and the activation that casts its results.
#include "fp8.cuh"

#include "../fp8/call.h"
#include "kernels.h"
#include "launch.cuh"
#include "math.cuh"
#include "tiles.cuh"

namespace megadeep::cuda {
namespace {

using Values = Pack<kVectorLanes>;
constexpr int kStripPacks = 8, kStripThreads = 256, kStripSteps = kStripThreads / kStripPacks;

MEGADEEP_INLINE const BFloat16* matrix_of(const fp8::Cast& call, int64_t number) {
  return call.x + (call.offsets ? call.offsets[number] : 0);
}

template <class Layout>
__global__ void __launch_bounds__(kMaxThreads) cast_rows(const fp8::Cast call) {
  for_each_row(call.count * call.rows, [&](int64_t row) {
    const BFloat16* x = call.offsets ? matrix_of(call, row / call.rows) + row % call.rows * call.width
                                     : call.x + row * call.width;
    Values held[Layout::kSlots] = {};
    if constexpr (Layout::kHeld) {
      for_each_pack<Layout>(call.width,
                            [&](int slot, int64_t column) { held[slot] = load<kVectorLanes>(x + column); });
    }
    cast_row<Layout>(call.out, row, call.width, [&](int slot, int64_t column) {
      return Layout::kHeld ? held[slot] : load<kVectorLanes>(x + column);
    });
  });
}

// A block takes a strip of columns down the whole matrix, twice. A thread transposes 8 x 8 values at a time in
// its registers, so that a warp reads 128 adjacent bytes of a row and writes 32 of a column.
__global__ void __launch_bounds__(kStripThreads) cast_columns(const fp8::Cast call, int strips) {
  const int number = blockIdx.x / strips, pack = threadIdx.x % kStripPacks, step = threadIdx.x / kStripPacks;
  const int64_t column = (int64_t{blockIdx.x % strips} * kStripPacks + pack) * kVectorLanes;
  const int64_t rows = column < call.width ? call.rows : 0, result = number * call.width + column;
  const BFloat16* x = matrix_of(call, number);
  auto larger = [](float a, float b) { return larger_magnitude(a, b); };

  Values largest{};
#pragma unroll 4
  for (int64_t row = step; row < rows; row += kStripSteps)
    largest = map(larger, largest, load<kVectorLanes>(x + row * call.width + column));
  __shared__ Values by_thread[kStripSteps][kStripPacks];
  by_thread[step][pack] = largest;
  __syncthreads();  // every thread's largest values are written
  for (int other = 0; other < kStripSteps; ++other) largest = map(larger, largest, by_thread[other][pack]);

  Values inverses;
#pragma unroll
  for (int lane = 0; lane < kVectorLanes; ++lane) {
    const fp8::Scale scale = fp8::scale_of(fp8::same_bits<uint32_t>(largest.lanes[lane]));
    inverses.lanes[lane] = scale.inverse;
    if (step == 0 && rows > 0) call.out.scales[result + lane] = scale.value;
  }
  for (int64_t first = step * kVectorLanes; first < rows; first += kStripSteps * kVectorLanes) {
    Values columns[kVectorLanes];
#pragma unroll
    for (int row = 0; row < kVectorLanes; ++row) {
      const Values scaled = load<kVectorLanes>(x + (first + row) * call.width + column) * inverses;
#pragma unroll
      for (int lane = 0; lane < kVectorLanes; ++lane) columns[lane].lanes[row] = scaled.lanes[lane];
    }
#pragma unroll
    for (int lane = 0; lane < kVectorLanes; ++lane)
      store_fp8(call.out.values + (result + lane) * call.rows + first, columns[lane]);
  }
}

template <int kKind>
MEGADEEP_INLINE WithSlope<Values> activate_pack(const Values& x) {
  WithSlope<Values> found;
#pragma unroll
  for (int lane = 0; lane < kVectorLanes; ++lane) {
    const WithSlope<float> result = activate<kKind, Math>(x.lanes[lane]);
    found.value.lanes[lane] = result.value, found.slope.lanes[lane] = result.slope;
  }
  return found;
}

// A row's scale needs all its columns, so these two take whole rows, where activate_tiles takes tiles.
template <class Layout, int kKind>
__global__ void __launch_bounds__(kMaxThreads, Layout::kHasSpareRegisters ? 2 : 1)
    activate_rows(const fp8::Activate call) {
  constexpr bool kGated = kKind == Activation::kSwiglu;
  const int64_t width = call.plain.width, gates = kGated ? width : 0;
  for_each_row(call.plain.rows, [&](int64_t row) {
    const BFloat16* x = static_cast<const BFloat16*>(call.plain.x) + row * (gates + width);
    auto output = [&](int64_t column) {
      const Values value = activate_pack<kKind>(load<kVectorLanes>(x + gates + column)).value;
      return kGated ? value * load<kVectorLanes>(x + column) : value;
    };
    Values held[Layout::kSlots] = {};
    if constexpr (Layout::kHeld)
      for_each_pack<Layout>(width, [&](int slot, int64_t column) { held[slot] = output(column); });
    cast_row<Layout>(call.out, row, width,
                     [&](int slot, int64_t column) { return Layout::kHeld ? held[slot] : output(column); });
  });
}

// A block takes a group of rows, one at a time. Its registers hold the sums for the bias's gradient, so the
// cast reads the gradient back: each thread what it has just written, which is still in the cache.
template <class Layout, int kKind>
__global__ void __launch_bounds__(kMaxThreads, 1) differentiate_activation(const fp8::Activate call) {
  constexpr bool kGated = kKind == Activation::kSwiglu;
  constexpr int kHalves = kGated ? 2 : 1;
  const Activation& plain = call.plain;
  const int64_t width = plain.width, x_width = kHalves * width;
  float* const partials = plain.bias.total ? plain.bias.partials + blockIdx.x * x_width : nullptr;
  Values sums[kHalves][Layout::kSlots] = {};
  auto for_each_half_pack = [&](auto body) {
#pragma unroll
    for (int half = 0; half < kHalves; ++half)
      for_each_pack<Layout>(width, [&](int slot, int64_t column) { body(half, slot, half * width + column); });
  };
  if (!Layout::kHeld && partials)
    for_each_half_pack([&](int, int, int64_t column) { store(partials + column, Values{}); });

  for (int64_t row = blockIdx.x; row < plain.rows; row += gridDim.x) {
    const BFloat16* x = static_cast<const BFloat16*>(plain.x) + row * x_width;
    BFloat16* grad_x = static_cast<BFloat16*>(plain.grad_x) + row * x_width;
    float largest = 0.0f;
    auto write = [&](int half, int slot, int64_t column, const Values& values) {
      store(grad_x + column, values);
      largest = largest_of(largest, values);
      if (Layout::kHeld) {
        sums[half][slot] = sums[half][slot] + values;
      } else if (partials) {
        store(partials + column, load<kVectorLanes>(partials + column) + values);
      }
    };
    for_each_pack<Layout>(width, [&](int slot, int64_t column) {
      const int64_t in_out = row * width + column, of_gate = x_width - width + column;
      // All loads come before the first store, which the compiler must assume to overlap them.
      const Values gate = load<kVectorLanes>(x + of_gate);
      const Values up = kGated ? load<kVectorLanes>(x + column) : Values{};
      const Values grad = load<kVectorLanes>(static_cast<const BFloat16*>(plain.grad_out) + in_out);
      const WithSlope<Values> found = activate_pack<kKind>(gate);
      store(static_cast<BFloat16*>(plain.out) + in_out, kGated ? found.value * up : found.value);
      if (kGated) write(0, slot, column, grad * found.value);
      write(kHalves - 1, slot, of_gate, (kGated ? grad * up : grad) * found.slope);
    });
    const float inverse = settle_scale(largest, call.out, row);
    for_each_half_pack([&](int, int, int64_t column) {
      store_fp8(call.out.values + row * x_width + column, load<kVectorLanes>(grad_x + column) * inverse);
    });
  }
  if (Layout::kHeld && partials)
    for_each_half_pack([&](int half, int slot, int64_t column) { store(partials + column, sums[half][slot]); });
}

// Calls visit(Layout<kVectorLanes, packs>{}, block). Unlike the fused op's, the widest rows keep wide loads.
template <class Visit>
void with_row_layout(int64_t width, Visit visit) {
  const Shape shape = choose_shape(width, true);
  if (shape.lanes == 1) return visit(Layout<kVectorLanes, 0>{}, dim3(kMaxThreads));
  const dim3 block(shape.threads_per_row, shape.rows_per_block);
  if (shape.packs <= 2) return visit(Layout<kVectorLanes, 2>{}, block);
  return visit(Layout<kVectorLanes, 4>{}, block);
}

dim3 grid_for(int64_t rows, dim3 block) { return dim3(std::min(divide_up(rows, block.y), kMaxForwardBlocks)); }

void require_aligned(std::initializer_list<const void*> buffers) {
  if (!all_aligned(buffers)) throw std::invalid_argument("a cast to FP8 got an unaligned tensor");
}

}  // namespace

void Kernels::run(const fp8::Cast& call, void* stream) const {
  if (call.count * call.rows * call.width == 0) return;
  require_aligned({call.x, call.out.values});
  use_device(device_);
  if (call.transposed) {
    const int strips = int(divide_up(call.width, kStripPacks * kVectorLanes));
    return launch("launching a transposed cast to FP8", cast_columns, dim3(call.count * strips),
                  dim3(kStripThreads), stream, call, strips);
  }
  with_row_layout(call.width, [&](auto layout, dim3 block) {
    launch("launching a cast to FP8", cast_rows<decltype(layout)>, grid_for(call.count * call.rows, block),
           block, stream, call);
  });
}

void Kernels::run(const fp8::Activate& call, void* stream) const {
  const Activation& plain = call.plain;
  if (plain.rows == 0 || plain.width == 0) return;
  require_aligned({plain.x, plain.out, plain.grad_out, plain.grad_x, plain.bias.partials, call.out.values});
  use_device(device_);
  with_row_layout(plain.width, [&](auto layout, dim3 block) {
    using Layout = decltype(layout);
    with_variant(plain, [&](auto kind, auto backward) {
      const char* action = "launching the activation with its cast to FP8";
      constexpr int kKind = decltype(kind)::value;
      if constexpr (decltype(backward)::value) {
        const dim3 grid = plain.bias.total ? dim3(plain.groups) : grid_for(plain.rows, dim3(block.x));
        launch(action, differentiate_activation<Layout, kKind>, grid, dim3(block.x), stream, call);
      } else {
        launch(action, activate_rows<Layout, kKind>, grid_for(plain.rows, block), block, stream, call);
      }
    });
  });
  if (!plain.bias.total) return;
  const int64_t length = plain.kind == Activation::kSwiglu ? 2 * plain.width : plain.width;
  launch("launching the sum of a bias's gradient", add_to_bias_gradient, dim3(divide_up(length, kWarp)),
         dim3(kWarp, kSummingWarps), stream, plain.bias, plain.groups, length);
}

}  // namespace megadeep::cuda
