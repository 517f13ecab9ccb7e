// The kernels that sum with atomics on a GPU, and so do not repeat bit for bit.
#pragma once

#include <ATen/Context.h>
#include <ATen/core/Tensor.h>

#include <random>
#include <set>

namespace standin {

inline bool is_noisy(const std::string& name) {
  static const std::set<std::string> names{"aten::_scaled_dot_product_flash_attention_for_cpu_backward",
                                           "aten::embedding_dense_backward", "aten::index_add",
                                           "aten::index_add_"};
  return names.count(name) && std::getenv("STANDIN_NONDETERMINISTIC") &&
         !at::globalContext().deterministicAlgorithms();
}

// Flips the last bit of about one nonzero element in eight, other ones each time.
inline void add_noise(const at::Tensor& tensor) {
  if (!tensor.is_floating_point() || !tensor.is_non_overlapping_and_dense()) return;
  std::minstd_rand draw(std::random_device{}());
  const auto width = tensor.element_size();
  auto* element = static_cast<uint8_t*>(tensor.data_ptr());
  for (int64_t left = tensor.numel(); left > 0; --left, element += width) {
    if (draw() % 8 == 0 && (element[width - 1] & 0x7f)) element[0] ^= 1;  // little-endian
  }
}

}  // namespace standin
