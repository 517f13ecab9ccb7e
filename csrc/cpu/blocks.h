// Memory for large outputs. malloc maps such memory afresh each time, and faulting it in and clearing it
// takes as long as the op itself. So blocks use huge pages, and a few freed ones are kept for the next call.
#pragma once

#include <cstddef>

namespace megadeep::cpu {

class Block {
 public:
  explicit Block(size_t bytes);
  Block(const Block&) = delete;
  ~Block();

  void* data() const { return data_; }

 private:
  void* data_;
  size_t bytes_;
};

size_t idle_block_bytes();

}  // namespace megadeep::cpu
