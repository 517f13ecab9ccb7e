// Attention for a block of queries at a time. The queries run along the vectors' lanes, so the softmax over
// the keys is elementwise. Backward recomputes the weights; nothing but the inputs is saved.
#pragma once

#include "branches.h"
#include "exponential.h"
#include "single_query.h"
#include "small_products.h"

namespace megadeep::cpu {
namespace {

constexpr int kBlockVectors = 2;
constexpr int64_t kBlock = kBlockVectors * kLanes;

// The linker would share std::min between the builds for different instruction sets.
int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
int64_t greater(int64_t a, int64_t b) { return a > b ? a : b; }

int64_t padded_width(const Attention& shape) { return (shape.width + kLanes - 1) / kLanes * kLanes; }

int64_t attention_scratch(const Attention& shape) {
  return 6 * (shape.keys + kBlock) * padded_width(shape) + 3 * shape.keys * kBlock;
}

// With `kPaired`, the products take bf16 factors, but for those of the scores' gradient: its terms cancel, so
// rounding them would cost several bits.
template <class Element, bool kPaired>
class AttentionTask {
 public:
  AttentionTask(const Attention& shape, const AttentionBuffers& buffers, int64_t task, float* scratch)
      : shape_(shape),
        buffers_(buffers),
        sequence_(task / shape.key_heads),
        key_head_(task % shape.key_heads),
        width_(padded_width(shape)) {
    auto take = [&](int64_t rows, int64_t columns) {
      return Matrix{(scratch += rows * columns) - rows * columns, columns};
    };
    k_ = take(shape.keys, width_), v_ = take(shape.keys, width_);
    grad_k_ = take(shape.keys, width_), grad_v_ = take(shape.keys, width_);
    q_ = take(kBlock, width_), rows_ = take(kBlock, width_);
    columns_ = take(width_, kBlock), result_ = take(width_, kBlock);
    weights_ = take(shape.keys, kBlock), grad_scores_ = take(shape.keys, kBlock);
    paired_k_ = take(shape.keys, width_), paired_v_ = take(shape.keys, width_);
    paired_scores_ = take(shape.keys, kBlock), paired_block_ = take(kBlock, width_);
  }

  void run() {
    const int64_t keys_at =
        sequence_ * shape_.keys * shape_.kv_stride + shape_.kv_column + key_head_ * shape_.width;
    const int64_t values_at = keys_at + shape_.key_heads * shape_.width;
    read(buffers_.kv, keys_at, shape_.kv_stride, shape_.keys, k_);
    read(buffers_.kv, values_at, shape_.kv_stride, shape_.keys, v_);
    const bool backward = buffers_.grad_q;
    if (backward) __builtin_memset(grad_k_.values, 0, 2 * shape_.keys * width_ * sizeof(float));
    paired_k_ = along_rows<kPaired>(k_, shape_.keys, paired_k_);
    paired_v_ = (backward ? along_rows<kPaired> : down_columns<kPaired>)(v_, shape_.keys, paired_v_);

    const int64_t sharing = shape_.heads / shape_.key_heads, out_stride = shape_.heads * shape_.width;
    for (int64_t head = key_head_ * sharing; head < (key_head_ + 1) * sharing; ++head) {
      for (first_ = 0; first_ < shape_.queries; first_ += kBlock) {
        count_ = first_ + kBlock < shape_.queries ? kBlock : shape_.queries - first_;
        find_keys();
        const int64_t row = sequence_ * shape_.queries + first_;
        const int64_t q_at = row * shape_.q_stride + head * shape_.width;
        const int64_t out_at = row * out_stride + head * shape_.width;
        read(buffers_.q, q_at, shape_.q_stride, count_, q_);
        weigh();
        if (backward) {
          read(buffers_.out, out_at, out_stride, count_, rows_);
          differentiate();
          sum_over_keys<false>(from_first_key(k_), grad_scores_);
          write(rows_, count_, buffers_.grad_q, q_at, shape_.q_stride);
        } else {
          sum_over_keys<kPaired>({paired_v_[words<kPaired>(from_)], paired_v_.stride}, weights_);
          scale_rows(inverse_sums_);
          write(rows_, count_, buffers_.out, out_at, out_stride);
        }
      }
    }
    if (backward) {
      write(grad_k_, shape_.keys, buffers_.grad_kv, keys_at, shape_.kv_stride);
      write(grad_v_, shape_.keys, buffers_.grad_kv, values_at, shape_.kv_stride);
    }
  }

 private:
  // Each query's keys, and the range that holds those of the whole block. No other key is read.
  void find_keys() {
    int64_t from = shape_.keys, to = 0;
    for (int64_t lane = 0; lane < kBlock; ++lane) {
      const int64_t query = first_ + lesser(lane, count_ - 1);
      int64_t start = 0, end = shape_.causal ? query + 1 : shape_.keys;
      if (buffers_.spans) {
        const int32_t* span = buffers_.spans + 2 * (sequence_ * shape_.queries + query);
        start = lesser(greater(span[0], 0), shape_.keys - 1);
        end = lesser(greater(span[1], start + 1), shape_.keys);
      }
      starts_[lane] = start, ends_[lane] = end;
      from = lesser(from, start), to = greater(to, end);
    }
    from_ = from & ~1;  // The paired values must not be cut.
    seen_ = to - from_;
  }

  Matrix from_first_key(Matrix of_keys) const { return {of_keys[from_], of_keys.stride}; }

  // Sets the scores to minus infinity where one of these lanes' queries does not see a key of the block.
  void hide_keys(int64_t lane) {
    Ints starts, ends;
    __builtin_memcpy(&starts, starts_ + lane, sizeof starts);
    __builtin_memcpy(&ends, ends_ + lane, sizeof ends);
    int32_t common_start = 0, common_end = shape_.keys;
    for (int each = 0; each < kLanes; ++each) {
      common_start = greater(starts[each], common_start);
      common_end = lesser(ends[each], common_end);
    }
    const Floats hidden = Floats{} - __builtin_inff();
    for (int32_t key = from_; key < from_ + seen_; ++key) {
      if (key == common_start && key < common_end) key = common_end;
      if (key == from_ + seen_) break;
      float* scores = weights_[key - from_];
      store(scores, Whole{lane}, (starts > key) | (ends <= key) ? hidden : load(scores, Whole{lane}));
    }
  }

  // The softmax's numerators, [key][query], and the inverses of their sums.
  void weigh() {
    score(from_first_key(paired_k_), q_, scale() * kLog2E, weights_);
    if (buffers_.mask) add_mask();
    const Floats hidden = Floats{} - __builtin_inff();
    for (int64_t lane = 0; lane < kBlock; lane += kLanes) {
      const Whole span{lane};
      hide_keys(lane);
      Floats largest = hidden, sum{};
      for (int64_t key = 0; key < seen_; ++key) {
        const Floats score = load(weights_[key], span);
        largest = score > largest ? score : largest;
      }
      for (int64_t key = 0; key < seen_; ++key) {
        const Floats weight = power_of_two(load(weights_[key], span) - largest);
        store(weights_[key], span, weight);
        sum += weight;
      }
      store(inverse_sums_, span, 1.0f / sum);
    }
  }

  void add_mask() {
    const bool shared = shape_.mask_rows == 1;
    for (int64_t query = 0; query < (shared ? 1 : count_); ++query) {
      const int64_t row = sequence_ * shape_.mask_rows + (shared ? 0 : first_ + query);
      const Element* mask = static_cast<const Element*>(buffers_.mask) + row * shape_.keys + from_;
      for_each_span(0, seen_, [&](auto span) {
        const Floats terms = load(mask, span) * kLog2E;
        for (int lane = 0; lane < span.count; ++lane) {
          float* scores = weights_[span.column + lane];
          if (!shared) scores[query] += terms[lane];
          for (int64_t each = 0; shared && each < kBlock; ++each) scores[each] += terms[lane];
        }
      });
    }
  }

  // From the output's gradient in `rows_`, finds that of the scores, and adds to those of the keys and
  // values.
  void differentiate() {
    score(from_first_key(paired_v_), rows_, scale(), grad_scores_);
    scale_rows(inverse_sums_);
    sum_over_queries<kPaired>(weights_, rows_, from_first_key(grad_v_));
    for (int64_t lane = 0; lane < kBlock; lane += kLanes) {
      const Whole span{lane};
      Floats mean{};
      for (int64_t key = 0; key < seen_; ++key)
        mean += load(weights_[key], span) * load(grad_scores_[key], span);
      const Floats inverse_sum = load(inverse_sums_, span);
      mean *= inverse_sum;
      for (int64_t key = 0; key < seen_; ++key) {
        const Floats weight = load(weights_[key], span) * inverse_sum;
        store(grad_scores_[key], span, weight * (load(grad_scores_[key], span) - mean));
      }
    }
    sum_over_queries<false>(grad_scores_, q_, from_first_key(grad_k_));
  }

  // scores[key][query] = factor * the product of the two rows. `of_keys` has been through `along_rows`.
  void score(Matrix of_keys, Matrix of_queries, float factor, Matrix scores) {
    const int64_t depth = words<kPaired>(shape_.width);
    __builtin_memset(of_queries[count_], 0, (kBlock - count_) * width_ * sizeof(float));
    transpose(along_rows<kPaired>(of_queries, kBlock, paired_block_), kBlock, (depth + 3) / 4 * 4, columns_);
    multiply<kPaired>(of_keys.as_left(), columns_, {seen_, depth, kBlock},
                      [=](int64_t key, Whole span, Floats sums)
                          MEGADEEP_INLINE_LAMBDA { store(scores[key], span, sums * factor); });
  }

  // totals[key] += the queries' rows, weighted by by_key[key].
  template <bool kInPairs>
  void sum_over_queries(Matrix by_key, Matrix of_queries, Matrix totals) {
    // The lane that completes an odd block's last pair belongs to no query, and may hold a NaN.
    for (int64_t key = 0; kInPairs && count_ % 2 && key < seen_; ++key) by_key[key][count_] = 0.0f;
    multiply<kInPairs>(along_rows<kInPairs>(by_key, seen_, paired_scores_).as_left(),
                       down_columns<kInPairs>(of_queries, count_, paired_block_),
                       {seen_, words<kInPairs>(count_), width_}, AddTo{totals});
  }

  // rows_[query] = the keys' rows, weighted by that query's column of `by_key`. `of_keys` has been through
  // `down_columns`.
  template <bool kInPairs>
  void sum_over_keys(Matrix of_keys, Matrix by_key) {
    multiply<kInPairs>(of_keys.transposed(), down_columns<kInPairs>(by_key, seen_, paired_scores_),
                       {shape_.width, words<kInPairs>(seen_), kBlock}, StoreIn{result_});
    __builtin_memset(result_[shape_.width], 0, (width_ - shape_.width) * kBlock * sizeof(float));
    transpose(result_, width_, kBlock, rows_);
  }

  float scale() const { return 1.0f / __builtin_sqrtf(float(shape_.width)); }

  void scale_rows(const float* factors) {
    for (int64_t row = 0; row < count_; ++row) {
      for (int64_t column = 0; column < width_; column += kLanes)
        store(rows_[row], Whole{column}, load(rows_[row], Whole{column}) * factors[row]);
    }
  }

  void read(const void* buffer, int64_t offset, int64_t stride, int64_t rows, Matrix to) const {
    for (int64_t row = 0; row < rows; ++row) {
      const Element* from = static_cast<const Element*>(buffer) + offset + row * stride;
      for_each_span(0, shape_.width, [&](auto span) MEGADEEP_INLINE_LAMBDA {
        store(to[row], Whole{span.column}, load(from, span));
      });
    }
  }

  void write(Matrix from, int64_t rows, void* buffer, int64_t offset, int64_t stride) const {
    for (int64_t row = 0; row < rows; ++row) {
      Element* to = static_cast<Element*>(buffer) + offset + row * stride;
      for_each_span(0, shape_.width, [&](auto span) MEGADEEP_INLINE_LAMBDA {
        store(to, span, load(from[row], Whole{span.column}));
      });
    }
  }

  const Attention shape_;
  const AttentionBuffers buffers_;
  const int64_t sequence_, key_head_, width_;
  int64_t first_ = 0, count_ = 0;  // the block's queries
  int64_t from_ = 0, seen_ = 0;    // the keys that they may see
  int32_t starts_[kBlock], ends_[kBlock];
  Matrix k_, v_, grad_k_, grad_v_, q_, rows_, columns_, result_, weights_, grad_scores_;
  Matrix paired_k_, paired_v_, paired_scores_, paired_block_;
  float inverse_sums_[kBlock];
};

void attention(const Attention& shape, const AttentionBuffers& buffers, int64_t task, float* scratch) {
  if (shape.queries == 1 && !buffers.grad_q && !buffers.spans) {
    const int64_t sharing = shape.heads / shape.key_heads, first = task % shape.key_heads * sharing;
    const auto attend = shape.bfloat16 ? attend_single_query<BFloat16> : attend_single_query<float>;
    for (int64_t head = first; head < first + sharing; ++head)
      attend(shape, buffers, task / shape.key_heads, head, scratch + padded_width(shape), scratch);
  } else if (shape.bfloat16) {
    AttentionTask<BFloat16, kHasPairInstructions>(shape, buffers, task, scratch).run();
  } else {
    AttentionTask<float, false>(shape, buffers, task, scratch).run();
  }
}

}  // namespace
}  // namespace megadeep::cpu
