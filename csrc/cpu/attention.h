// Attention for a block of queries at a time. The queries run along the vectors' lanes, so the softmax over
// the keys is elementwise. Backward recomputes the weights; nothing but the inputs is saved.
#pragma once

#include "branches.h"
#include "exponential.h"
#include "small_products.h"

namespace megadeep::cpu {
namespace {

constexpr int kBlockVectors = 2;
constexpr int64_t kBlock = kBlockVectors * kLanes;

int64_t padded_width(const Attention& shape) { return (shape.width + kLanes - 1) / kLanes * kLanes; }

int64_t attention_scratch(const Attention& shape) {
  return 4 * (shape.keys + kBlock) * padded_width(shape) + 2 * shape.keys * kBlock;
}

template <class Element>
class AttentionTask {
 public:
  AttentionTask(const Attention& shape, const AttentionBuffers& buffers, int64_t task, float* scratch)
      : shape_(shape),
        buffers_(buffers),
        sequence_(task / shape.key_heads),
        key_head_(task % shape.key_heads) {
    const int64_t width = padded_width(shape);
    auto take = [&](int64_t rows, int64_t columns) {
      return Matrix{(scratch += rows * columns) - rows * columns, columns};
    };
    k_ = take(shape.keys, width), v_ = take(shape.keys, width);
    grad_k_ = take(shape.keys, width), grad_v_ = take(shape.keys, width);
    q_ = take(kBlock, width), rows_ = take(kBlock, width);
    columns_ = take(width, kBlock), result_ = take(width, kBlock);
    weights_ = take(shape.keys, kBlock), grad_scores_ = take(shape.keys, kBlock);
  }

  void run() {
    const int64_t keys_at =
        sequence_ * shape_.keys * shape_.kv_stride + shape_.kv_column + key_head_ * shape_.width;
    const int64_t values_at = keys_at + shape_.key_heads * shape_.width;
    read(buffers_.kv, keys_at, shape_.kv_stride, shape_.keys, k_);
    read(buffers_.kv, values_at, shape_.kv_stride, shape_.keys, v_);
    const bool backward = buffers_.grad_q;
    if (backward) __builtin_memset(grad_k_.values, 0, 2 * shape_.keys * k_.columns * sizeof(float));

    const int64_t sharing = shape_.heads / shape_.key_heads, out_stride = shape_.heads * shape_.width;
    for (int64_t head = key_head_ * sharing; head < (key_head_ + 1) * sharing; ++head) {
      for (first_ = 0; first_ < shape_.queries; first_ += kBlock) {
        count_ = first_ + kBlock < shape_.queries ? kBlock : shape_.queries - first_;
        seen_ = shape_.causal ? first_ + count_ : shape_.keys;
        const int64_t row = sequence_ * shape_.queries + first_;
        const int64_t q_at = row * shape_.q_stride + head * shape_.width;
        const int64_t out_at = row * out_stride + head * shape_.width;
        read(buffers_.q, q_at, shape_.q_stride, count_, q_);
        weigh();
        if (backward) {
          read(buffers_.out, out_at, out_stride, count_, rows_);
          differentiate();
          write(rows_, count_, buffers_.grad_q, q_at, shape_.q_stride);
        } else {
          multiply<false>(v_.transposed(), weights_, result_, shape_.width, seen_);
          result_to_rows();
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
  // The softmax's numerators, [key][query], and the inverses of their sums.
  void weigh() {
    rows_to_columns(q_, scale() * kLog2E);
    multiply<false>(k_.as_left(), columns_, weights_, seen_, shape_.width);
    if (buffers_.mask) add_mask();
    const Floats hidden = Floats{} - __builtin_inff();
    for (int64_t lane = 0; lane < kBlock; lane += kLanes) {
      const Whole span{lane};
      for (int64_t key = first_ + lane + 1; shape_.causal && key < seen_; ++key) {
        const Ints later = Ints(lane_numbers()) < int32_t(key - first_ - lane);
        store(weights_[key], span, later ? hidden : load(weights_[key], span));
      }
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
      const Element* mask = static_cast<const Element*>(buffers_.mask) + row * shape_.keys;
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

  // Turns the output's gradient in `rows_` into the queries', and adds to those of the keys and values.
  void differentiate() {
    scale_rows(inverse_sums_);
    multiply<true>(weights_.as_left(), rows_, grad_v_, seen_, count_);
    rows_to_columns(rows_, scale());
    multiply<false>(v_.as_left(), columns_, grad_scores_, seen_, shape_.width);
    for (int64_t lane = 0; lane < kBlock; lane += kLanes) {
      const Whole span{lane};
      Floats mean{};
      for (int64_t key = 0; key < seen_; ++key)
        mean += load(weights_[key], span) * load(grad_scores_[key], span);
      mean *= load(inverse_sums_, span);
      for (int64_t key = 0; key < seen_; ++key)
        store(grad_scores_[key], span, load(weights_[key], span) * (load(grad_scores_[key], span) - mean));
    }
    multiply<true>(grad_scores_.as_left(), q_, grad_k_, seen_, count_);
    multiply<false>(k_.transposed(), grad_scores_, result_, shape_.width, seen_);
    result_to_rows();
  }

  float scale() const { return 1.0f / __builtin_sqrtf(float(shape_.width)); }

  void scale_rows(const float* factors) {
    for (int64_t row = 0; row < count_; ++row) {
      for (int64_t column = 0; column < rows_.columns; column += kLanes)
        store(rows_[row], Whole{column}, load(rows_[row], Whole{column}) * factors[row]);
    }
  }

  void rows_to_columns(Matrix rows, float factor) {
    __builtin_memset(rows[count_], 0, (kBlock - count_) * rows.columns * sizeof(float));
    transpose(rows, kBlock, columns_, factor);
  }

  void result_to_rows() {
    __builtin_memset(result_[shape_.width], 0, (rows_.columns - shape_.width) * kBlock * sizeof(float));
    transpose(result_, rows_.columns, rows_, 1.0f);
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
  const int64_t sequence_, key_head_;
  int64_t first_ = 0, count_ = 0, seen_ = 0;  // the block's queries, and how many keys they may see
  Matrix k_, v_, grad_k_, grad_v_, q_, rows_, columns_, result_, weights_, grad_scores_;
  float inverse_sums_[kBlock];
};

void attention(const Attention& shape, const AttentionBuffers& buffers, int64_t task, float* scratch) {
  if (shape.bfloat16) return AttentionTask<BFloat16>(shape, buffers, task, scratch).run();
  AttentionTask<float>(shape, buffers, task, scratch).run();
}

}  // namespace
}  // namespace megadeep::cpu
