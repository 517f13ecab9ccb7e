// The CPU's kernels: picks an instruction set and shares the work among threads.
#pragma once

#include <string>
#include <vector>

#include "branches.h"
#include "elementwise.h"
#include "experts.h"
#include "fp8.h"
#include "rows.h"
#include "streams.h"

namespace megadeep::cpu {

// Those that this processor runs, fastest first.
std::vector<std::string> instruction_sets();

bool has_openmp();

class Kernels {
 public:
  explicit Kernels(const std::string& instruction_set);

  void forward(const Problem& problem, const ForwardBuffers& buffers, int threads) const;
  void backward(const Problem& problem, const BackwardBuffers& buffers, int threads) const;
  void attention(const Attention& shape, const AttentionBuffers& buffers, int threads) const;
  void product(const Product& call, int threads) const;
  void run(const GroupedProduct& call, int threads) const;
  void run(const Activation& call, int threads) const;
  void run(const Affine& call, int threads) const;
  void run(const Rotary& call, int threads) const;
  void run(const CrossEntropy& call, int threads) const;
  void run(const streams::Forward& call, int threads) const;
  void run(const streams::Backward& call, int threads) const;
  void run(const experts::Route& call, int threads) const;
  void run(const experts::LogitsGradient& call, int threads) const;
  void run(const experts::Scatter& call, int threads) const;
  void run(const experts::Gather& call, int threads) const;
  void run(const experts::GatherGradients& call, int threads) const;
  void run(const experts::AddUsed& call, int threads) const;
  void run(const fp8::Cast& call, int threads) const;
  void run(const fp8::Activate& call, int threads) const;
  void run(const fp8::Widen& call, int threads) const;

 private:
  const RowKernels* rows_ = nullptr;
  const BranchKernels* branches_ = nullptr;
  const ElementwiseKernels* elementwise_ = nullptr;
  const StreamsKernels* streams_ = nullptr;
  const ExpertKernels* experts_ = nullptr;
  const Fp8Kernels* fp8_ = nullptr;
};

}  // namespace megadeep::cpu
