// Products of matrices that lie in the cache, where a BLAS call would spend its time on packing.
//
// With `kPaired`, each word of a factor is a pair as in pairs.h, and the depth counts pairs.
#pragma once

#include "pairs.h"

namespace megadeep::cpu {
namespace {

constexpr int kTileVectors = kLanes == 16 ? 4 : 2;  // Six rows of sums must fit the registers.

// The left factor is read one word at a time, so it may be transposed for free.
struct Left {
  const float* values;
  int64_t row_stride, column_stride;
};

struct Matrix {
  float* values;
  int64_t stride;

  float* operator[](int64_t row) const { return values + row * stride; }
  Left as_left() const { return {values, stride, 1}; }
  Left transposed() const { return {values, 1, stride}; }
};

struct Sizes {
  int64_t rows, depth, columns;  // `columns` is a multiple of kLanes
};

// What becomes of a vector of finished sums.
struct StoreIn {
  Matrix c;
  void operator()(int64_t row, Whole span, Floats sums) const { store(c[row], span, sums); }
};
struct AddTo {
  Matrix c;
  void operator()(int64_t row, Whole span, Floats sums) const {
    store(c[row], span, load(c[row], span) + sums);
  }
};

template <bool kPaired, int kRows, int kVectors, class Finish>
MEGADEEP_INLINE void multiply_tile(Left a, Matrix b, int64_t depth, int64_t row, int64_t column,
                                   Finish finish) {
  Floats sums[kRows][kVectors] = {};
  const float* left = a.values + row * a.row_stride;
  for (int64_t k = 0; k < depth; ++k, left += a.column_stride) {
    Floats right[kVectors];
    for (int v = 0; v < kVectors; ++v) right[v] = load(b[k], Whole{column + v * kLanes});
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) {
      for (int v = 0; v < kVectors; ++v) {
        const float* word = left + r * a.row_stride;
        sums[r][v] = kPaired ? add_pair_products(sums[r][v], word, right[v]) : sums[r][v] + *word * right[v];
      }
    }
  }
#pragma GCC unroll 6
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) finish(row + r, Whole{column + v * kLanes}, sums[r][v]);
  }
}

template <bool kPaired, int kVectors = kTileVectors, class Finish>
void multiply(Left a, Matrix b, Sizes sizes, Finish finish, int64_t column = 0) {
  const auto [rows, depth, columns] = sizes;
  for (; column + kVectors * kLanes <= columns; column += kVectors * kLanes) {
    int64_t row = 0;
    for (; row + 6 <= rows && rows - row != 8; row += 6)
      multiply_tile<kPaired, 6, kVectors>(a, b, depth, row, column, finish);
    for (; row + 4 <= rows; row += 4) multiply_tile<kPaired, 4, kVectors>(a, b, depth, row, column, finish);
    for (; row < rows; ++row) multiply_tile<kPaired, 1, kVectors>(a, b, depth, row, column, finish);
  }
  if constexpr (kVectors > 1) {
    if (column < columns) multiply<kPaired, kVectors / 2>(a, b, sizes, finish, column);
  }
}

// Row k of `to` pairs rows 2k and 2k + 1 of `from`. An odd last row is paired with zeros.
template <class Element>
void pair_rows(const Element* from, int64_t stride, int64_t rows, int64_t columns, Matrix to) {
  for (int64_t row = 0; row < rows; row += 2, from += 2 * stride) {
    for (int64_t column = 0; column < columns; column += kLanes) {
      const Whole span{column};
      const Words second = row + 1 < rows ? bfloat16_words(from + stride, span) : Words{};
      store(to[row / 2], span, Floats(bfloat16_words(from, span) | second << 16));
    }
  }
}

template <bool kPaired>
int64_t words(int64_t depth) {
  return kPaired ? (depth + 1) / 2 : depth;
}

// An fp32 matrix as a factor whose depth runs along its rows: itself, or its pairs in `scratch`.
template <bool kPaired>
Matrix along_rows(Matrix from, int64_t rows, Matrix scratch) {
  for (int64_t row = 0; kPaired && row < rows; ++row) {
    for (int64_t column = 0; column < from.stride; column += kLanes) {
      const Whole span{column};
      store_bits(reinterpret_cast<BFloat16*>(scratch[row]), span, to_factors(load(from[row], span)));
    }
  }
  return kPaired ? scratch : from;
}

// The same, where the depth runs down its columns.
template <bool kPaired>
Matrix down_columns(Matrix from, int64_t rows, Matrix scratch) {
  if (kPaired) pair_rows(from.values, from.stride, rows, from.stride, scratch);
  return kPaired ? scratch : from;
}

// In blocks of 4 x 4, which every instruction set shuffles cheaply. It only moves words, so pairs survive.
void transpose(Matrix from, int64_t rows, int64_t columns, Matrix to) {
  typedef float Four __attribute__((vector_size(16)));
  for (int64_t row = 0; row < rows; row += 4) {
    for (int64_t column = 0; column < columns; column += 4) {
      Four in[4];
      for (int r = 0; r < 4; ++r) __builtin_memcpy(&in[r], from[row + r] + column, sizeof(Four));
      auto low = [](Four a, Four b) { return Four{a[0], b[0], a[1], b[1]}; };
      auto high = [](Four a, Four b) { return Four{a[2], b[2], a[3], b[3]}; };
      const Four mixed[4] = {low(in[0], in[2]), low(in[1], in[3]), high(in[0], in[2]), high(in[1], in[3])};
      for (int c = 0; c < 4; ++c) {
        const Four a = mixed[c / 2 * 2], b = mixed[c / 2 * 2 + 1], out = c % 2 ? high(a, b) : low(a, b);
        __builtin_memcpy(to[column + c] + row, &out, sizeof out);
      }
    }
  }
}

}  // namespace
}  // namespace megadeep::cpu
