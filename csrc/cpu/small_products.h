// Products of matrices that lie in the cache, where a BLAS call would spend its time on packing.
#pragma once

#include "simd.h"

namespace megadeep::cpu {
namespace {

// The left factor is read one number at a time, so it may be transposed for free.
struct Left {
  const float* values;
  int64_t row_stride, column_stride;
};

struct Matrix {
  float* values;
  int64_t columns;  // a multiple of kLanes

  float* operator[](int64_t row) const { return values + row * columns; }
  Left as_left() const { return {values, columns, 1}; }
  Left transposed() const { return {values, 1, columns}; }
};

template <int kRows, int kVectors, bool kAdd>
MEGADEEP_INLINE void multiply_tile(Left a, Matrix b, Matrix c, int64_t depth, int64_t row, int64_t column) {
  Floats sums[kRows][kVectors] = {};
  const float* left = a.values + row * a.row_stride;
  for (int64_t k = 0; k < depth; ++k, left += a.column_stride) {
    Floats right[kVectors];
    for (int v = 0; v < kVectors; ++v) right[v] = load(b[k], Whole{column + v * kLanes});
    for (int r = 0; r < kRows; ++r) {
      for (int v = 0; v < kVectors; ++v) sums[r][v] += left[r * a.row_stride] * right[v];
    }
  }
  for (int r = 0; r < kRows; ++r) {
    for (int v = 0; v < kVectors; ++v) {
      const Whole span{column + v * kLanes};
      store(c[row + r], span, kAdd ? load(c[row + r], span) + sums[r][v] : sums[r][v]);
    }
  }
}

template <int kVectors, bool kAdd>
MEGADEEP_INLINE void multiply_columns(Left a, Matrix b, Matrix c, int64_t rows, int64_t depth,
                                      int64_t column) {
  int64_t row = 0;
  for (; row + 6 <= rows && rows - row != 8; row += 6)
    multiply_tile<6, kVectors, kAdd>(a, b, c, depth, row, column);
  for (; row + 4 <= rows; row += 4) multiply_tile<4, kVectors, kAdd>(a, b, c, depth, row, column);
  for (; row < rows; ++row) multiply_tile<1, kVectors, kAdd>(a, b, c, depth, row, column);
}

// c = a b, or c += a b, where a is [rows][depth].
template <bool kAdd>
void multiply(Left a, Matrix b, Matrix c, int64_t rows, int64_t depth) {
  int64_t column = 0;
  for (; column + 2 * kLanes <= c.columns; column += 2 * kLanes)
    multiply_columns<2, kAdd>(a, b, c, rows, depth, column);
  if (column < c.columns) multiply_columns<1, kAdd>(a, b, c, rows, depth, column);
}

// In blocks of 4 x 4, which every instruction set shuffles cheaply.
void transpose(Matrix from, int64_t rows, Matrix to, float factor) {
  typedef float Four __attribute__((vector_size(16)));
  for (int64_t row = 0; row < rows; row += 4) {
    for (int64_t column = 0; column < from.columns; column += 4) {
      Four in[4];
      for (int r = 0; r < 4; ++r) __builtin_memcpy(&in[r], from[row + r] + column, sizeof(Four));
      auto low = [](Four a, Four b) { return Four{a[0], b[0], a[1], b[1]}; };
      auto high = [](Four a, Four b) { return Four{a[2], b[2], a[3], b[3]}; };
      const Four mixed[4] = {low(in[0], in[2]), low(in[1], in[3]), high(in[0], in[2]), high(in[1], in[3])};
      for (int c = 0; c < 4; ++c) {
        const Four a = mixed[c / 2 * 2], b = mixed[c / 2 * 2 + 1],
                   out = (c % 2 ? high(a, b) : low(a, b)) * factor;
        __builtin_memcpy(to[column + c] + row, &out, sizeof out);
      }
    }
  }
}

}  // namespace
}  // namespace megadeep::cpu
