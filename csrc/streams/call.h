// One call of the op between two sublayers of a model with several residual streams. It has two halves, and
// either may be absent:
//
//   write:  x[i] = N(alpha * x[i] + write[i] * drop(branch + branch_bias))   for each stream i
//   read:   mixed = N(sum of read[i] * x[i])
//
// A half without a weight has no norm N. The streams are fp32, [rows][streams][width], and other rows have
// the branch's dtype. megadeep/ops/streams/ has checked the buffers, which are aligned to their element only.
#pragma once

#include "../problem.h"

namespace megadeep::streams {

struct Numbers {
  int64_t rows, streams, width;
  bool bfloat16, rms;
  float alpha, eps;
  int64_t dropout_site;
  uint32_t dropout_threshold;
  float dropout_scale;
};

struct Half {
  const float* shares;         // [streams], or null if this half is absent
  const float *weight, *bias;  // optional: [streams][width] in a write, and [width] in a read
  void* saved;                 // for backward: a write's dropped branch, or a read's normalised rows
  RowStats* stats;             // for backward: of each norm of each row
};

struct Forward {
  Numbers numbers;
  const float* x;
  const void* branch;
  const float* branch_bias;  // optional
  const int64_t* row_keys;   // optional: dropout's
  Half write, read;
  float* out;
  void* mixed;
  void* copy;  // optional, without a write: x in the branch's dtype
};

enum Gradient : int { kWeight, kBias, kBranchBias, kReadWeight, kReadBias, kWrite, kRead, kGradients };
constexpr int kEarlierWrites = 2;  // A layer has three sublayers at most.

// Only the streams that entered the layer were saved. Backward repeats the layer's writes on them.
struct Backward {
  Numbers numbers;
  const void* entered;
  const float* grad_out;
  const void* grad_mixed;
  const int64_t* row_keys;
  Half earlier[kEarlierWrites], write, read;
  float* grad_x;  // optional
  void* grad_branch;
  float* totals[kGradients];  // each optional; they are added to
};

// The floats that one group of rows works in, by their offsets.
struct Workspace {
  static constexpr int kHeldRows =
      4;  // These come first, for a row's workers that cannot keep it in registers.

  int64_t starts[kGradients], lengths[kGradients];  // of the group's sums of the parameters' gradients
  int64_t tallies, tally_floats;  // [2][streams][tally_floats]: each worker's part of the shares' gradients
  int64_t size;
};

static inline Workspace workspace_for(int64_t streams, int64_t width, int64_t tally_floats) {
  Workspace space{
      {}, {streams * width, streams * width, width, width, width, streams, streams}, 0, tally_floats, 0};
  auto take = [&space](int64_t floats) {
    const int64_t start = space.size;
    space.size += (floats + 15) / 16 * 16;
    return start;
  };
  take(Workspace::kHeldRows * width);
  for (int kind = 0; kind < kGradients; ++kind) space.starts[kind] = take(space.lengths[kind]);
  space.tallies = take(2 * streams * tally_floats);
  return space;
}

}  // namespace megadeep::streams
