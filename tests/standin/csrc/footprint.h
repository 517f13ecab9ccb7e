// The bytes that a tensor's elements lie in.
#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>

namespace standin {

class Footprint {
 public:
  Footprint(const void* data, int64_t bytes) : begin(reinterpret_cast<intptr_t>(data)), end(begin + bytes), run_(bytes) {}

  // Of a tensor that has elements.
  explicit Footprint(const at::Tensor& tensor) : Footprint(tensor.const_data_ptr(), tensor.element_size()) {
    Steps steps;
    for (int64_t axis = 0; axis < tensor.dim(); ++axis) {
      if (tensor.size(axis) > 1 && tensor.stride(axis)) steps.push_back({tensor.stride(axis) * run_, tensor.size(axis)});
    }
    std::sort(steps.begin(), steps.end());
    for (const auto& [stride, count] : steps) {
      end += stride * (count - 1);
      if (stride <= run_) {
        run_ += stride * (count - 1);
      } else {
        steps_.push_back({stride, count});
      }
    }
  }

  bool overlaps(const Footprint& other) const {
    if (end <= other.begin || other.end <= begin) return false;
    const auto theirs = other.runs();
    return std::ranges::any_of(runs(), [&](intptr_t run) {
      const auto next = std::ranges::upper_bound(theirs, run - other.run_);
      return next != theirs.end() && *next < run + run_;
    });
  }

  // It may miss that one with gaps holds a smaller one.
  bool holds(const Footprint& other) const {
    return steps_.empty() ? begin <= other.begin && other.end <= end
                          : begin == other.begin && run_ == other.run_ && steps_ == other.steps_;
  }

  intptr_t begin, end;

 private:
  using Steps = c10::SmallVector<std::pair<int64_t, int64_t>, 2>;  // bytes and counts

  // Where each run of adjacent bytes begins, in order.
  std::vector<intptr_t> runs() const {
    std::vector<intptr_t> found{begin};
    for (const auto& [stride, count] : steps_) {
      const size_t inner = found.size();
      for (size_t index = 0; index < inner * (count - 1); ++index) found.push_back(found[index] + stride);
    }
    std::ranges::sort(found);
    return found;
  }

  int64_t run_;
  Steps steps_;
};

}  // namespace standin
