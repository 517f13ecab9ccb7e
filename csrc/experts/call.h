// The calls around a mixture's experts. megadeep/ops/experts/routing.py defines what they compute.
//
// megadeep/ops/experts/kernels.py has checked the buffers. They are contiguous, and aligned to their element
// only. A choice is one of a token's `active` experts, and its place is its row among all experts' rows.
#pragma once

#include "../problem.h"

namespace megadeep::experts {

constexpr int kMostExperts = 1024;
constexpr int kChunkTokens = 32;  // A word has a bit for each token of a chunk.

struct Gating {
  int64_t tokens;
  int experts, active;
  bool sigmoid, normalises;
  float scale;
};

struct Route {
  Gating gating;
  const float *logits, *balance;
  const bool* counted;  // [tokens], or null if `loads` is
  int64_t* loads;       // [experts], which gains the counted tokens' choices
  int32_t* chosen;      // [tokens][active], as are the next two
  float* gates;
  int32_t* places;
  int32_t* ends;    // [experts]
  int32_t* counts;  // a workspace of [experts], and then [experts][chunks of tokens]
};

struct LogitsGradient {
  Gating gating;
  const float* logits;
  const int32_t* chosen;
  const float *gates, *of_gates;
  float* of_logits;
};

struct Rows {
  int64_t tokens;
  int active;
  int64_t width;
  bool bfloat16;
};

struct Scatter {
  Rows shape;
  const void* x;
  const int32_t* places;
  void* rows;
};

struct Gather {
  Rows shape;
  const void* rows;
  const int32_t* places;
  const float* gates;  // optional
  const void* onto;    // optional
  void* out;
};

struct GatherGradients {
  Rows shape;
  const void *grad, *rows;
  const int32_t* places;
  const float* gates;
  void* of_rows;
  float* of_gates;
};

// totals += terms, both [experts][width], for the experts that have rows. The others' terms are not read.
struct AddUsed {
  int64_t experts, width;
  const BFloat16* terms;
  const int32_t* ends;
  float* totals;
};

}  // namespace megadeep::experts
