// Launches the activations, a norm's recomputed output, the rotary positions and the cross-entropy.
#include "activation.cuh"
#include "affine.cuh"
#include "cross_entropy.cuh"
#include "kernels.h"
#include "launch.cuh"
#include "rotary.cuh"

namespace megadeep::cuda {
namespace {

constexpr int64_t kMostLogitsForWarp = 2048;

bool in_whole_packs(const HeadStrides& strides) {
  return (strides.batch | strides.head | strides.token) % kVectorLanes == 0;
}

template <class Call>
void launch_tiles(const char* action, void (*kernel)(Call), const Call& call, int64_t packs,
                  int64_t bias_length, void* stream) {
  launch(action, kernel, dim3(divide_up(packs, kWarp), call.groups), dim3(kWarp, kTileWarps), stream, call);
  if (!call.bias.total) return;
  launch("launching the sum of a bias's gradient", add_to_bias_gradient, dim3(divide_up(bias_length, kWarp)),
         dim3(kWarp, kSummingWarps), stream, call.bias, call.groups, bias_length);
}

}  // namespace

void Kernels::run(const Activation& call, void* stream) const {
  if (call.rows == 0 || call.width == 0) return;
  use_device(device_);
  const bool wide = call.width % kVectorLanes == 0 &&
                    all_aligned({call.x, call.out, call.grad_out, call.grad_x, call.bias.partials});
  const int64_t packs = wide ? call.width / kVectorLanes : call.width;
  const int64_t x_width = call.kind == Activation::kSwiglu ? 2 * call.width : call.width;
  with_packs(call.bfloat16, wide, [&](auto element, auto lanes) {
    using Element = decltype(element);
    using Lanes = decltype(lanes);
    with_variant(call, [&](auto kind, auto backward) {
      auto kernel = activate_tiles<Element, Lanes::value, decltype(kind)::value, decltype(backward)::value>;
      launch_tiles("launching the activation", kernel, call, packs, x_width, stream);
    });
  });
}

void Kernels::run(const Affine& call, void* stream) const {
  if (call.rows == 0 || call.width == 0) return;
  use_device(device_);
  const bool wide = call.width % kVectorLanes == 0 && all_aligned({call.normalized, call.out});
  const dim3 grid(divide_up(wide ? call.width / kVectorLanes : call.width, kWarp), call.groups);
  with_packs(call.bfloat16, wide, [&](auto element, auto lanes) {
    auto kernel = affine_tiles<decltype(element), decltype(lanes)::value>;
    launch("launching a norm's recomputed output", kernel, grid, dim3(kWarp, kTileWarps), stream, call);
  });
}

void Kernels::run(const Rotary& call, void* stream) const {
  if (call.rows == 0) return;
  use_device(device_);
  const bool wide =
      call.width % (2 * kVectorLanes) == 0 && in_whole_packs(call.q_strides) &&
      in_whole_packs(call.k_strides) && in_whole_packs(call.v_strides) &&
      all_aligned({call.q, call.k, call.v, call.cos, call.sin, call.packed, call.bias.partials});
  const int64_t heads = call.query_heads + (call.v ? 2 : 1) * call.key_heads;
  const int64_t packs = heads * divide_up(call.width, wide ? 2 * kVectorLanes : 2);
  with_packs(call.bfloat16, wide, [&](auto element, auto lanes) {
    auto kernel = rotate_tiles<decltype(element), decltype(lanes)::value>;
    launch_tiles("launching the rotary positions", kernel, call, packs, heads * call.width, stream);
  });
}

void Kernels::run(const CrossEntropy& call, void* stream) const {
  if (call.rows == 0) return;
  use_device(device_);
  const char* action = "launching the cross-entropy";
  if (call.step == CrossEntropy::kCombine)
    return launch(action, combine_rows, dim3(divide_up(call.rows, kMaxThreads)), kMaxThreads, stream, call);
  const dim3 block =
      call.columns <= kMostLogitsForWarp ? dim3(kWarp, kNarrowRowsPerBlock) : dim3(kMaxThreads);
  const dim3 grid(std::min(divide_up(call.rows, block.y), kMaxForwardBlocks));
  const bool wide = call.columns % kVectorLanes == 0 && all_aligned({call.logits});
  with_packs(call.bfloat16, wide, [&](auto element, auto lanes) {
    using Element = decltype(element);
    constexpr int kLanes = decltype(lanes)::value;
    auto kernel = call.step == CrossEntropy::kSummarise ? summarise_rows<Element, kLanes>
                                                        : differentiate_rows<Element, kLanes>;
    launch(action, kernel, grid, block, stream, call);
  });
}

}  // namespace megadeep::cuda
