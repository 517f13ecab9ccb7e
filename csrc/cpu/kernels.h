// The op on the CPU: picks an instruction set and shares the rows among threads.
#pragma once

#include <string>
#include <vector>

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

 private:
  const RowKernels* rows_;
};

}  // namespace megadeep::cpu
