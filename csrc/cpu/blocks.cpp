#include "blocks.h"

#include <sys/mman.h>

#include <cstdint>
#include <mutex>
#include <new>
#include <vector>

namespace megadeep::cpu {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;
constexpr size_t kMaxIdleBlocks = 8;
constexpr size_t kMaxIdleBytes = size_t{1} << 30;

struct Mapping {
  void* data;
  size_t bytes;
};

// Oldest first. Never destroyed, because a tensor may outlive this module's statics.
std::vector<Mapping>& idle = *new std::vector<Mapping>;
std::mutex& idle_lock = *new std::mutex;  // Any thread may free a tensor, with the GIL or without.

size_t idle_bytes() {
  size_t total = 0;
  for (const Mapping& mapping : idle) total += mapping.bytes;
  return total;
}

size_t round_up_to_huge_page(size_t value) { return (value + kHugePage - 1) / kHugePage * kHugePage; }

void* take_idle(size_t bytes) {
  const std::lock_guard held(idle_lock);
  for (size_t index = idle.size(); index-- > 0;) {
    if (idle[index].bytes != bytes) continue;
    void* data = idle[index].data;
    idle.erase(idle.begin() + index);
    return data;
  }
  return nullptr;
}

// Maps one huge page too many, and trims both ends to start on a boundary.
void* map_huge_pages(size_t bytes) {
  void* mapped = mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) throw std::bad_alloc();
  const size_t lead = round_up_to_huge_page(uintptr_t(mapped)) - uintptr_t(mapped);
  char* data = static_cast<char*>(mapped) + lead;
  if (lead > 0) munmap(mapped, lead);
  munmap(data + bytes, kHugePage - lead);
#ifdef MADV_HUGEPAGE
  madvise(data, bytes, MADV_HUGEPAGE);  // only advice: a refusal is harmless
#endif
  return data;
}

}  // namespace

size_t idle_block_bytes() {
  const std::lock_guard held(idle_lock);
  return idle_bytes();
}

Block::Block(size_t bytes) : data_(take_idle(round_up_to_huge_page(bytes))), bytes_(bytes) {
  if (!data_) data_ = map_huge_pages(round_up_to_huge_page(bytes));
}

Block::~Block() {
  const std::lock_guard held(idle_lock);
  idle.push_back({data_, round_up_to_huge_page(bytes_)});
  while (idle.size() > kMaxIdleBlocks || idle_bytes() > kMaxIdleBytes) {
    munmap(idle.front().data, idle.front().bytes);
    idle.erase(idle.begin());
  }
}

}  // namespace megadeep::cpu
