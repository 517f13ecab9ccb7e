// The three products of a linear layer, for one tile of the result. All matrices are stored by rows.
#pragma once

#include "branches.h"
#include "small_products.h"

namespace megadeep::cpu {
namespace {

constexpr int64_t kPanel = 64;  // columns of the right factor that are packed at once

int64_t at_most(int64_t count, int64_t limit) { return count < limit ? count : limit; }

// Tokens whose rows stay in the cache together. fp32 rows are read where they lie, with long strides.
int64_t tokens_at_once(const Product& call) { return call.bfloat16 ? 1024 : 128; }

// A stride that is a power of two would use few of the cache's sets.
int64_t packed_stride(int64_t columns) { return columns | 16; }

int64_t product_scratch(const Product& call, int64_t tile_rows) {
  if (call.form != Product::kAddTransposedLeft)
    return call.rows == 1 && !call.bfloat16 ? 0 : call.depth * kPanel;
  const int64_t pairs = (at_most(call.depth, tokens_at_once(call)) + 1) / 2;
  return call.bfloat16 ? pairs * (kPanel + packed_stride(tile_rows)) : 0;
}

// The rows of a factor as `multiply` reads them: fp32 where they are, bf16 paired in `scratch`.
Matrix as_factor(float* rows, int64_t stride, int64_t, int64_t, Matrix) { return {rows, stride}; }
Matrix as_factor(BFloat16* rows, int64_t stride, int64_t count, int64_t columns, Matrix scratch) {
  pair_rows(rows, stride, count, columns, scratch);
  return scratch;
}

template <class Element>
void add_column_sums(const Element* rows, int64_t stride, int64_t count, int64_t columns, float* totals) {
  for (int64_t column = 0; column < columns; column += kLanes) {
    Floats sum{};
    for (int64_t row = 0; row < count; ++row) sum += load(rows + row * stride, Whole{column});
    store(totals, Whole{column}, load(totals, Whole{column}) + sum);
  }
}

template <class Element>
void add_transposed_product(const Product& call, Tile tile, float* scratch) {
  constexpr int kPerWord = 4 / sizeof(Element);
  const Matrix c{static_cast<float*>(call.c), call.columns};
  for (int64_t first = 0; first < call.depth; first += tokens_at_once(call)) {
    const int64_t tokens = at_most(call.depth - first, tokens_at_once(call));
    const int64_t depth = words<kPerWord == 2>(tokens);
    Element* a = static_cast<Element*>(call.a) + first * call.rows + tile.row;
    Element* b = static_cast<Element*>(call.b) + first * call.columns;
    const Matrix left =
        as_factor(a, call.rows, tokens, tile.rows, {scratch + depth * kPanel, packed_stride(tile.rows)});
    if (call.bias && tile.column == 0)
      add_column_sums(a, call.rows, tokens, tile.rows, static_cast<float*>(call.bias) + tile.row);
    for (int64_t column = tile.column; column < tile.column + tile.columns; column += kPanel) {
      const int64_t columns = at_most(tile.column + tile.columns - column, kPanel);
      const Matrix right = as_factor(b + column, call.columns, tokens, columns, {scratch, kPanel});
      multiply<kPerWord == 2>(left.transposed(), right, {tile.rows, depth, columns},
                              AddTo{{c[tile.row] + column, c.stride}});
    }
  }
}

template <class Element>
void stored_product(const Product& call, Tile tile, float* scratch) {
  constexpr int kPerWord = 4 / sizeof(Element);
  const int64_t depth = call.depth / kPerWord, stride = call.columns;
  const Left left{static_cast<float*>(call.a) + tile.row * depth, depth, 1};
  for (int64_t column = tile.column; column < tile.column + tile.columns; column += kPanel) {
    const int64_t columns = at_most(tile.column + tile.columns - column, kPanel);
    Matrix right{scratch, kPanel};
    if (call.form == Product::kTransposedRight) {
      transpose({static_cast<float*>(call.b) + column * depth, depth}, columns, depth, right);
    } else {
      right = as_factor(static_cast<Element*>(call.b) + column, stride, call.depth, columns, right);
    }
    Element* c = static_cast<Element*>(call.c) + tile.row * stride + column;
    const Element* bias = call.bias ? static_cast<Element*>(call.bias) + column : nullptr;
    multiply<kPerWord == 2>(left, right, {tile.rows, depth, columns},
                            [=](int64_t row, Whole span, Floats sums) MEGADEEP_INLINE_LAMBDA {
                              store(c + row * stride, span, bias ? sums + load(bias, span) : sums);
                            });
  }
}

// A single fp32 row, as in generation. It reads each weight once, in order.
void row_product(const Product& call, Tile tile) {
  const float *a = static_cast<float*>(call.a), *b = static_cast<float*>(call.b);
  const float* bias = static_cast<float*>(call.bias);
  float* c = static_cast<float*>(call.c);
  const int64_t begin = tile.column, end = begin + tile.columns;
  for (int64_t column = begin; column < end; ++column) c[column] = bias ? bias[column] : 0.0f;
  if (call.form == Product::kTransposedRight) {
    for (int64_t column = begin; column < end; ++column) {
      Floats sum{};
      for (int64_t k = 0; k < call.depth; k += kLanes)
        sum += load(a, Whole{k}) * load(b + column * call.depth, Whole{k});
      c[column] += sum_lanes(sum);
    }
    return;
  }
  for (int64_t first = 0; first < call.depth; first += 8) {
    for (int64_t column = begin; column < end; column += kLanes) {
      Floats sum = load(c, Whole{column});
      for (int64_t k = first; k < first + 8; ++k) sum += a[k] * load(b + k * call.columns, Whole{column});
      store(c, Whole{column}, sum);
    }
  }
}

void product(const Product& call, Tile tile, float* scratch) {
  if (call.form == Product::kAddTransposedLeft)
    return (call.bfloat16 ? add_transposed_product<BFloat16> : add_transposed_product<float>)(call, tile,
                                                                                              scratch);
  if (call.bfloat16) return stored_product<BFloat16>(call, tile, scratch);
  return call.rows == 1 ? row_product(call, tile) : stored_product<float>(call, tile, scratch);
}

}  // namespace
}  // namespace megadeep::cpu
