#include "kernels.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <stdexcept>

#include "build_facts.h"  // written by setup.py

#ifdef _OPENMP
#include <omp.h>
#endif

namespace megadeep::cpu {
namespace {

constexpr int64_t kMinElementsForThreads = 32768;  // below this, waking a thread costs more than it saves
constexpr int64_t kMinRowsPerGroup = 32;           // keeps the partial sums small beside the rows
constexpr int64_t kMaxGroups = 64;
constexpr int64_t kCacheLineFloats = 16;
constexpr int64_t kRowsCastAtOnce = 8;
constexpr int64_t kMostNarrowWeights = 1 << 16;

struct InstructionSet {
  const char* name;
  const RowKernels* rows;
  const BranchKernels* branches;
  const ElementwiseKernels* elementwise;
  const StreamsKernels* streams;
  const ExpertKernels* experts;
  const Fp8Kernels* fp8;
};

std::vector<InstructionSet> supported_sets() {
  std::vector<InstructionSet> sets;
#if defined(__x86_64__)
  // Every processor with AVX2 and FMA also has the F16C conversions.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f");
#if MEGADEEP_WITH_AVX512_BF16
  if (avx512 && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512bw"))
    sets.push_back({"avx512_bf16", &kAvx512Rows, &kAvx512Bf16Branches, &kAvx512Elementwise, &kAvx512Streams,
                    &kAvx512Experts, &kAvx512Fp8});
#endif
  if (avx512)
    sets.push_back({"avx512", &kAvx512Rows, &kAvx512Branches, &kAvx512Elementwise, &kAvx512Streams,
                    &kAvx512Experts, &kAvx512Fp8});
  if (avx2)
    sets.push_back(
        {"avx2", &kAvx2Rows, &kAvx2Branches, &kAvx2Elementwise, &kAvx2Streams, &kAvx2Experts, &kAvx2Fp8});
#endif
#if defined(__aarch64__)
  sets.push_back({"neon", &kBaselineRows, &kBaselineBranches, &kBaselineElementwise, &kBaselineStreams,
                  &kBaselineExperts, &kBaselineFp8});
#else
  sets.push_back({"plain", &kBaselineRows, &kBaselineBranches, &kBaselineElementwise, &kBaselineStreams,
                  &kBaselineExperts, &kBaselineFp8});
#endif
  return sets;
}

int64_t divide_up(int64_t count, int64_t size) { return (count + size - 1) / size; }

// Part `index` of `total` items cut into `parts` nearly equal ranges.
RowRange share(int64_t total, int64_t parts, int64_t index) {
  return {total * index / parts, total * (index + 1) / parts};
}

// Uninitialised floats for several owners, no two of which share a cache line.
class Slabs {
 public:
  Slabs(int64_t owners, int64_t floats_each)
      : stride_(divide_up(floats_each, kCacheLineFloats) * kCacheLineFloats),
        lines_(new CacheLine[owners * stride_ / kCacheLineFloats]) {}

  float* operator[](int64_t owner) const { return reinterpret_cast<float*>(lines_.get()) + owner * stride_; }

 private:
  struct alignas(kCacheLineFloats * sizeof(float)) CacheLine {
    float values[kCacheLineFloats];
  };
  int64_t stride_;
  std::unique_ptr<CacheLine[]> lines_;
};

int useful_threads(int64_t elements, int threads) {
  return elements < kMinElementsForThreads ? 1 : std::max(threads, 1);
}

// Calls work(thread, team size) on every thread of a team of at most `threads`.
template <class Work>
void on_threads(int threads, Work work) {
#ifdef _OPENMP
  if (threads > 1) {
#pragma omp parallel num_threads(threads)
    work(omp_get_thread_num(), omp_get_num_threads());
    return;
  }
#endif
  work(0, 1);
}

// Calls work(task, thread) for each task. A thread starts on its own share, whose rows its cache is likely to
// hold, and then helps the others: on a shared machine no two cores are equally fast.
template <class Work>
void run_tasks(int64_t tasks, int threads, Work work) {
  struct alignas(64) Counter {
    std::atomic<int64_t> taken{0};
  };
  threads = std::min<int64_t>(threads, tasks);
  std::vector<Counter> counters(threads);
  on_threads(threads, [&](int thread, int) {
    for (int turn = 0; turn < threads; ++turn) {
      const int owner = (thread + turn) % threads;
      const auto [begin, end] = share(tasks, threads, owner);
      for (int64_t task; (task = begin + counters[owner].taken++) < end;) work(task, thread);
    }
  });
}

// Calls kernel(call, rows, sums) for each group of rows, then adds the sums to the bias's gradient.
template <class Kernel, class Call>
void run_groups(Kernel kernel, const Call& call, int64_t width, int threads) {
  float *const total = call.bias.total, *const sums = total ? call.bias.partials : nullptr;
  on_threads(useful_threads(call.rows * width, threads), [&](int thread, int team) {
    const RowRange mine = share(call.groups, team, thread);
    for (int64_t group = mine.begin; group < mine.end; ++group) {
      if (sums) std::fill_n(sums + group * width, width, 0.0f);
      kernel(call, share(call.rows, call.groups, group), sums ? sums + group * width : nullptr);
    }
  });
  if (!total || call.groups == 0) return;
  for (int64_t group = 1; group < call.groups; ++group) {
    for (int64_t column = 0; column < width; ++column) sums[column] += sums[group * width + column];
  }
  for (int64_t column = 0; column < width; ++column) total[column] += sums[column];
}

// Calls kernel(call, range) on each thread's share of `rows` rows of this width.
template <class Call>
void run_rows(void (*kernel)(const Call&, RowRange), const Call& call, int64_t rows, int64_t width,
              int threads) {
  on_threads(useful_threads(rows * width, threads),
             [&](int thread, int team) { kernel(call, share(rows, team, thread)); });
}

// Calls work(rows) on a few of these rows at a time, and casts them to FP8 while they are in the cache.
template <class Work>
void casting_after(Work work, RowRange rows, const Fp8Kernels& kernels, const void* written, int64_t width,
                   const Fp8Rows& out) {
  const fp8::Cast cast{1, rows.end, width, false, static_cast<const BFloat16*>(written), nullptr, out};
  const int64_t step = out.values ? kRowsCastAtOnce : rows.end - rows.begin;
  for (int64_t begin = rows.begin; begin < rows.end; begin += step) {
    const RowRange few{begin, std::min(begin + step, rows.end)};
    work(few);
    if (out.values) kernels.cast(cast, few);
  }
}

Product product_of_group(const GroupedProduct& call, int64_t group) {
  const int64_t first = group ? call.ends[group - 1] : 0, tokens = call.ends[group] - first;
  const int64_t bytes = call.bfloat16 ? sizeof(BFloat16) : sizeof(float);
  Product one{Product::Form(call.form), call.rows, call.depth, call.columns, call.bfloat16};
  if (one.form == Product::kAddTransposedLeft) {
    one.depth = tokens;
    one.a = call.a + first * call.rows * bytes;
    one.b = call.b + first * call.columns * bytes;
    one.c = call.c + group * call.rows * call.columns * sizeof(float);
  } else {
    one.rows = tokens;
    one.a = call.a + first * call.depth * bytes;
    one.b = call.b + group * call.depth * call.columns * bytes;
    one.c = call.c + first * call.columns * bytes;
  }
  return one;
}

// A narrow weight is packed by every thread, for its own tokens. A wide one is cut into panels.
Tile first_tile(const Product& call, int threads) {
  auto each = [&](int64_t count) { return divide_up(count, threads * kCacheLineFloats) * kCacheLineFloats; };
  const bool adds = call.form == Product::kAddTransposedLeft;
  if (call.rows == 1) return {0, 1, 0, each(call.columns)};
  if ((adds ? call.rows : call.depth) * call.columns <= kMostNarrowWeights)
    return {0, each(call.rows), 0, call.columns};
  return adds ? Tile{0, 128, 0, 512} : Tile{0, 1024, 0, 64};
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet& set : supported_sets()) names.push_back(set.name);
  return names;
}

bool has_openmp() {
#ifdef _OPENMP
  return true;
#else
  return false;
#endif
}

Kernels::Kernels(const std::string& instruction_set) {
  for (const InstructionSet& set : supported_sets()) {
    if (instruction_set != set.name) continue;
    rows_ = set.rows, branches_ = set.branches, elementwise_ = set.elementwise;
    streams_ = set.streams, experts_ = set.experts, fp8_ = set.fp8;
  }
  if (!rows_) throw std::invalid_argument("this processor does not run " + instruction_set);
}

void Kernels::forward(const Problem& problem, const ForwardBuffers& buffers, int threads) const {
  threads = useful_threads(problem.rows * problem.width, threads);
  const Slabs scratch(threads, problem.width);
  on_threads(threads, [&](int thread, int team) {
    auto work = [&](RowRange few) { rows_->forward(problem, buffers, few, scratch[thread]); };
    casting_after(work, share(problem.rows, team, thread), *fp8_, buffers.copy, problem.width, buffers.cast);
  });
}

// The groups depend on the row count alone and are added in order, so no bit depends on the thread count.
void Kernels::backward(const Problem& problem, const BackwardBuffers& buffers, int threads) const {
  threads = useful_threads(problem.rows * problem.width, threads);
  const int64_t groups = std::min(divide_up(problem.rows, kMinRowsPerGroup), kMaxGroups);
  const Slabs scratch(threads, problem.width);
  const Slabs sums(groups, kParameters * problem.width);
  float* const totals[kParameters] = {buffers.grad_weight, buffers.grad_bias, buffers.grad_branch_bias};

  on_threads(threads, [&](int thread, int team) {
    const RowRange mine = share(groups, team, thread);
    for (int64_t group = mine.begin; group < mine.end; ++group) {
      for (int parameter = 0; parameter < kParameters; ++parameter) {
        if (totals[parameter]) std::fill_n(sums[group] + parameter * problem.width, problem.width, 0.0f);
      }
      auto work = [&](RowRange few) { rows_->backward(problem, buffers, few, scratch[thread], sums[group]); };
      casting_after(work, share(problem.rows, groups, group), *fp8_, buffers.grad_branch, problem.width,
                    buffers.cast);
    }
  });

  on_threads(groups * problem.width < kMinElementsForThreads ? 1 : threads, [&](int thread, int team) {
    const auto [begin, end] = share(problem.width, team, thread);
    for (int parameter = 0; parameter < kParameters; ++parameter) {
      float* total = totals[parameter];
      if (!total) continue;
      if (!problem.accumulate) std::fill(total + begin, total + end, 0.0f);
      for (int64_t group = 0; group < groups; ++group) {
        const float* partial = sums[group] + parameter * problem.width;
        for (int64_t column = begin; column < end; ++column) total[column] += partial[column];
      }
    }
  });
}

void Kernels::attention(const Attention& shape, const AttentionBuffers& buffers, int threads) const {
  threads = useful_threads(shape.batch * shape.heads * shape.queries * shape.keys, threads);
  const Slabs scratch(threads, branches_->attention_scratch(shape));
  run_tasks(shape.batch * shape.key_heads, threads,
            [&](int64_t task, int thread) { branches_->attention(shape, buffers, task, scratch[thread]); });
}

void Kernels::product(const Product& call, int threads) const {
  if (call.rows == 0) return;
  threads = useful_threads(call.rows * call.depth * call.columns / kCacheLineFloats, threads);
  const Tile size = first_tile(call, threads);
  const int64_t across = divide_up(call.columns, size.columns);
  const Slabs scratch(threads, branches_->product_scratch(call, size.rows));
  run_tasks(across * divide_up(call.rows, size.rows), threads, [&](int64_t task, int thread) {
    const int64_t row = task / across * size.rows, column = task % across * size.columns;
    const Tile tile{row, std::min(size.rows, call.rows - row), column,
                    std::min(size.columns, call.columns - column)};
    branches_->product(call, tile, scratch[thread]);
  });
}

// With enough groups, a thread takes whole ones, so that each weight is packed only once.
void Kernels::run(const GroupedProduct& call, int threads) const {
  const int64_t tokens = call.form == Product::kAddTransposedLeft ? call.depth : call.rows;
  if (!std::is_sorted(call.ends, call.ends + call.groups) || call.ends[0] < 0 ||
      call.ends[call.groups - 1] != tokens)
    throw std::invalid_argument("the groups' ends do not divide the GEMM's rows");
  threads = useful_threads(call.rows * call.depth * call.columns / kCacheLineFloats, threads);
  const bool whole = tokens >= call.groups && call.groups >= 2 * threads;
  run_tasks(call.groups, whole ? threads : 1, [&](int64_t group, int) {
    const Product one = product_of_group(call, group);
    if (one.depth > 0) product(one, whole ? 1 : threads);
  });
}

void Kernels::run(const Activation& call, int threads) const {
  const int64_t x_width = call.kind == Activation::kSwiglu ? 2 * call.width : call.width;
  run_groups(elementwise_->activation, call, x_width, threads);
}

void Kernels::run(const Affine& call, int threads) const {
  run_rows(elementwise_->affine, call, call.rows, call.width, threads);
}

void Kernels::run(const Rotary& call, int threads) const {
  run_groups(elementwise_->rotary, call, (call.query_heads + 2 * call.key_heads) * call.width, threads);
}

void Kernels::run(const CrossEntropy& call, int threads) const {
  const int64_t elements = call.step == CrossEntropy::kCombine ? call.rows : call.rows * call.columns;
  on_threads(useful_threads(elements, threads), [&](int thread, int team) {
    elementwise_->cross_entropy(call, share(call.rows, team, thread));
  });
}

void Kernels::run(const streams::Forward& call, int threads) const {
  const streams::Numbers& numbers = call.numbers;
  threads = useful_threads(numbers.rows * numbers.streams * numbers.width, threads);
  const Slabs memory(threads, streams::Workspace::kHeldRows * numbers.width);
  on_threads(threads, [&](int thread, int team) {
    streams_->forward(call, share(numbers.rows, team, thread), memory[thread]);
  });
}

// As in the fused op, no bit depends on the thread count.
void Kernels::run(const streams::Backward& call, int threads) const {
  const streams::Numbers& numbers = call.numbers;
  const int64_t groups = std::min(divide_up(numbers.rows, kMinRowsPerGroup * numbers.streams), kMaxGroups);
  const streams::Workspace space = streams::workspace_for(numbers.streams, numbers.width, kTallyFloats);
  const Slabs memory(groups, space.size);
  on_threads(useful_threads(numbers.rows * numbers.streams * numbers.width, threads),
             [&](int thread, int team) {
               const RowRange mine = share(groups, team, thread);
               for (int64_t group = mine.begin; group < mine.end; ++group)
                 streams_->backward(call, share(numbers.rows, groups, group), space, memory[group]);
             });
  for (int kind = 0; kind < streams::kGradients; ++kind) {
    for (int64_t group = 0; call.totals[kind] && group < groups; ++group) {
      const float* sums = memory[group] + space.starts[kind];
      for (int64_t column = 0; column < space.lengths[kind]; ++column)
        call.totals[kind][column] += sums[column];
    }
  }
}

void Kernels::run(const experts::Route& call, int threads) const {
  const experts::Gating& gating = call.gating;
  run_rows(experts_->choose, call, gating.tokens, gating.experts * gating.active, threads);
  experts_->place(call);
}

void Kernels::run(const experts::LogitsGradient& call, int threads) const {
  run_rows(experts_->logits_gradient, call, call.gating.tokens, call.gating.experts, threads);
}

void Kernels::run(const experts::Scatter& call, int threads) const {
  run_rows(experts_->scatter, call, call.shape.tokens, call.shape.active * call.shape.width, threads);
}

void Kernels::run(const experts::Gather& call, int threads) const {
  run_rows(experts_->gather, call, call.shape.tokens, call.shape.active * call.shape.width, threads);
}

void Kernels::run(const experts::GatherGradients& call, int threads) const {
  const experts::Rows& shape = call.shape;
  run_rows(experts_->gather_gradients, call, shape.tokens * shape.active, shape.width, threads);
}

void Kernels::run(const experts::AddUsed& call, int threads) const {
  run_rows(experts_->add_used, call, call.experts, call.width, threads);
}

void Kernels::run(const fp8::Cast& call, int threads) const {
  const int64_t each = call.transposed ? call.width : call.rows;
  run_rows(fp8_->cast, call, call.count * each, call.transposed ? call.rows : call.width, threads);
}

void Kernels::run(const fp8::Activate& call, int threads) const {
  const Activation& plain = call.plain;
  const int64_t width = plain.width, x_width = plain.kind == Activation::kSwiglu ? 2 * width : width;
  if (plain.grad_out) {
    auto kernel = [&](const Activation&, RowRange rows, float* sums) {
      auto work = [&](RowRange few) { elementwise_->activation(plain, few, sums); };
      casting_after(work, rows, *fp8_, plain.grad_x, x_width, call.out);
    };
    return run_groups(kernel, plain, x_width, threads);
  }
  threads = useful_threads(plain.rows * x_width, threads);
  const Slabs scratch(threads, width);
  on_threads(threads, [&](int thread, int team) {
    const RowRange mine = share(plain.rows, team, thread);
    for (int64_t row = mine.begin; row < mine.end; ++row) {
      Activation one = plain;
      one.x = static_cast<const BFloat16*>(plain.x) + row * x_width, one.out = scratch[thread];
      elementwise_->activation(one, {0, 1}, nullptr);
      const Fp8Rows out{call.out.values + row * width, call.out.scales + row};
      fp8_->cast({1, 1, width, false, static_cast<const BFloat16*>(one.out), nullptr, out}, {0, 1});
    }
  });
}

void Kernels::run(const fp8::Widen& call, int threads) const {
  run_rows(fp8_->widen, call, call.rows, call.width, threads);
}

}  // namespace megadeep::cpu
