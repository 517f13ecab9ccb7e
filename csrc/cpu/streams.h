// The C++ twin of csrc/cuda/streams.cu, for one thread's range of rows.
#pragma once

#include "../streams/call.h"
#include "rows.h"

namespace megadeep::cpu {

constexpr int64_t kTallyFloats = 16;  // the lanes of the widest vector

// `memory` is laid out as a streams::Workspace. Forward needs only its held rows.
struct StreamsKernels {
  void (*forward)(const streams::Forward&, RowRange, float* memory);
  void (*backward)(const streams::Backward&, RowRange, const streams::Workspace&, float* memory);
};

// setup.py compiles streams.cpp once for each of these that the platform has.
extern const StreamsKernels kBaselineStreams, kAvx2Streams, kAvx512Streams;

}  // namespace megadeep::cpu
