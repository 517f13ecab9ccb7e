// The C++ twins of csrc/cuda/experts.cu, for one thread's range of tokens, choices or experts.
#pragma once

#include "../experts/call.h"
#include "rows.h"

namespace megadeep::cpu {

struct ExpertKernels {
  void (*choose)(const experts::Route&, RowRange tokens);
  void (*place)(const experts::Route&);  // once all tokens have chosen
  void (*logits_gradient)(const experts::LogitsGradient&, RowRange tokens);
  void (*scatter)(const experts::Scatter&, RowRange tokens);
  void (*gather)(const experts::Gather&, RowRange tokens);
  void (*gather_gradients)(const experts::GatherGradients&, RowRange choices);
  void (*add_used)(const experts::AddUsed&, RowRange experts);
};

// setup.py compiles experts.cpp once for each of these that the platform has.
extern const ExpertKernels kBaselineExperts, kAvx2Experts, kAvx512Experts;

}  // namespace megadeep::cpu
