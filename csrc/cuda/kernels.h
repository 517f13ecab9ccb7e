// Kernels on one CUDA device. Nothing here allocates or synchronises. Failures throw std::runtime_error.
#pragma once

#include "../elementwise.h"
#include "../experts/call.h"
#include "../fp8/call.h"
#include "../problem.h"
#include "../streams/call.h"

namespace megadeep::cuda {

class Kernels {
 public:
  // Throws if the driver or the device cannot run this build.
  explicit Kernels(int device);

  void forward(const Problem& problem, const ForwardBuffers& buffers, void* stream) const;

  // `workspace` holds workspace_floats(rows, width) floats, aligned to 16 bytes, and need not be cleared.
  void backward(const Problem& problem, const BackwardBuffers& buffers, float* workspace, void* stream) const;
  int64_t workspace_floats(int64_t rows, int64_t width) const;

  void run(const Activation& call, void* stream) const;
  void run(const Affine& call, void* stream) const;
  void run(const Rotary& call, void* stream) const;
  void run(const CrossEntropy& call, void* stream) const;
  void run(const experts::Route& call, void* stream) const;
  void run(const experts::LogitsGradient& call, void* stream) const;
  void run(const experts::Scatter& call, void* stream) const;
  void run(const experts::Gather& call, void* stream) const;
  void run(const experts::GatherGradients& call, void* stream) const;
  void run(const experts::AddUsed& call, void* stream) const;
  void run(const fp8::Cast& call, void* stream) const;
  void run(const fp8::Activate& call, void* stream) const;

  // `workspace` is as above, with streams_workspace_floats(rows, streams, width) floats.
  void run(const streams::Forward& call, float* workspace, void* stream) const;
  void run(const streams::Backward& call, float* workspace, void* stream) const;
  int64_t streams_workspace_floats(int64_t rows, int64_t streams, int64_t width) const;

 private:
  int device_;
  int multiprocessors_;
};

}  // namespace megadeep::cuda
