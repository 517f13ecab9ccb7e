// Runs each warp as far as it can go before the next one starts, first to last in one block and last to first
// in the next. That is the schedule under which a missing barrier does the most harm.
//
// This file is compiled without the sanitizers, which do not follow a switch of stacks.
#include <sys/mman.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>

#include "cuda_runtime.h"

namespace emulator {
namespace {

constexpr unsigned kWarp = 32;
constexpr size_t kStackBytes = 256 << 10;

// Where a thread has stopped: the end of the kernel, a shuffle, or the barrier at a line of a file.
struct Stop {
  const char* place;
  int line;
  bool operator!=(const Stop& other) const { return place != other.place || line != other.line; }
};
const Stop kFinished{"the end", 0};
const char* const kShuffle = "a shuffle";

using Context = void* [5];

struct Fiber {
  Context context;
  bool started;
  Stop stop;
};

Fiber fibers[1024];
Context scheduler;
unsigned current;
const std::function<void()>* current_kernel;
uint64_t offered[kWarp], received[kWarp];
bool last_warp_first;

// swapcontext would make a system call for each switch.
[[gnu::noinline]] void jump(Context target) { __builtin_longjmp(target, 1); }

[[gnu::noinline]] void pause_at(Stop stop) {
  fibers[current].stop = stop;
  if (__builtin_setjmp(fibers[current].context) == 0) jump(scheduler);
}

void serve_kernels() {
  for (;;) {
    (*current_kernel)();
    pause_at(kFinished);
  }
}

[[gnu::noinline]] void start_fiber() {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp =
      mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, serve_kernels, 0);
  fibers[current].started = true;
  setcontext(&context);
}

[[gnu::noinline]] void resume(unsigned thread) {
  current = thread;
  threadIdx = dim3(thread % blockDim.x, thread / blockDim.x, 0);
  if (__builtin_setjmp(scheduler) == 0)
    fibers[current].started ? jump(fibers[current].context) : start_fiber();
}

void require_same_stop(unsigned first, unsigned second) {
  const Stop one = fibers[first].stop, other = fibers[second].stop;
  if (one != other) {
    std::fprintf(stderr, "threads diverged: %u waits at %s:%d, %u at %s:%d\n", first, one.place, one.line,
                 second, other.place, other.line);
    std::_Exit(1);
  }
}

void run_warp_to_barrier(unsigned first) {
  for (;;) {
    for (unsigned lane = 0; lane < kWarp; ++lane) {
      resume(first + lane);
      require_same_stop(first, first + lane);
    }
    if (fibers[first].stop.place != kShuffle) return;
    const int lane_xor = fibers[first].stop.line;
    for (unsigned lane = 0; lane < kWarp; ++lane) received[lane] = offered[lane ^ lane_xor];
  }
}

void run_block() {
  const unsigned warps = blockDim.x * blockDim.y / kWarp;
  last_warp_first = !last_warp_first;
  do {
    for (unsigned warp = 0; warp < warps; ++warp)
      run_warp_to_barrier(kWarp * (last_warp_first ? warps - 1 - warp : warp));
    for (unsigned warp = 1; warp < warps; ++warp) require_same_stop(0, kWarp * warp);
  } while (fibers[0].stop != kFinished);
}

}  // namespace

void wait_for_block(const char* file, int line) { pause_at({file, line}); }

uint64_t exchange_in_warp(uint64_t bits, int lane_xor) {
  offered[current % kWarp] = bits;
  pause_at({kShuffle, lane_xor});
  return received[current % kWarp];
}

void run_grid(dim3 grid, dim3 block, const std::function<void()>& kernel) {
  if (block.x * block.y % kWarp != 0) {
    std::fprintf(stderr, "a block of %u x %u threads ends in a partial warp\n", block.x, block.y);
    std::_Exit(1);
  }
  gridDim = grid;
  blockDim = block;
  current_kernel = &kernel;
  for (blockIdx.y = 0; blockIdx.y < grid.y; ++blockIdx.y) {
    for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x) run_block();
  }
}

}  // namespace emulator
