// The CPU's kernels: picks an instruction set and shares the work among threads.
#pragma once

#include <string>
#include <vector>

#include "branches.h"
#include "rows.h"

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
  void gelu(const Gelu& call, int64_t elements, int threads) const;
  void product(const Product& call, int threads) const;

 private:
  const RowKernels* rows_ = nullptr;
  const BranchKernels* branches_ = nullptr;
};

}  // namespace megadeep::cpu
