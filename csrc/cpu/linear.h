// The three products of a linear layer whose weight stays in the cache. All matrices are fp32, by rows.
#pragma once

#include "branches.h"
#include "small_products.h"

namespace megadeep::cpu {
namespace {

constexpr int64_t kRowsAtOnce = 48, kDepthAtOnce = 128;

int64_t at_most(int64_t count, int64_t limit) { return count < limit ? count : limit; }

// Rows `begin` to `end` of c += a' b, and the sums of those columns of a.
void add_transposed_product(const Product& call, int64_t begin, int64_t end) {
  const Matrix a{call.a, call.rows}, b{call.b, call.columns}, c{call.c, call.columns};
  for (int64_t first = 0; first < call.depth; first += kDepthAtOnce) {
    const int64_t depth = at_most(call.depth - first, kDepthAtOnce);
    multiply<true>({a[first] + begin, 1, a.columns}, {b[first], b.columns}, {c[begin], c.columns},
                   end - begin, depth);
    for (int64_t column = begin; call.bias && column < end; column += kLanes) {
      Floats sum{};
      for (int64_t k = first; k < first + depth; ++k) sum += load(a[k], Whole{column});
      store(call.bias, Whole{column}, load(call.bias, Whole{column}) + sum);
    }
  }
}

// Columns `begin` to `end` of a single row. It reads each weight once, in order.
void row_product(const Product& call, int64_t begin, int64_t end) {
  for (int64_t column = begin; column < end; ++column) call.c[column] = call.bias ? call.bias[column] : 0.0f;
  if (call.form == Product::kTransposedRight) {
    for (int64_t column = begin; column < end; ++column) {
      Floats sum{};
      for (int64_t k = 0; k < call.depth; k += kLanes)
        sum += load(call.a, Whole{k}) * load(call.b + column * call.depth, Whole{k});
      call.c[column] += sum_lanes(sum);
    }
    return;
  }
  for (int64_t first = 0; first < call.depth; first += 8) {
    for (int64_t column = begin; column < end; column += kLanes) {
      Floats sum = load(call.c, Whole{column});
      for (int64_t k = first; k < first + 8; ++k)
        sum += call.a[k] * load(call.b + k * call.columns, Whole{column});
      store(call.c, Whole{column}, sum);
    }
  }
}

void product(const Product& call, int64_t begin, int64_t end, float* scratch) {
  if (call.rows == 1) return row_product(call, begin, end);
  if (call.form == Product::kAddTransposedLeft) return add_transposed_product(call, begin, end);
  const Matrix a{call.a, call.depth}, c{call.c, call.columns};
  const Matrix b{call.form == Product::kTransposedRight ? scratch : call.b, call.columns};
  if (call.form == Product::kTransposedRight) transpose({call.b, call.depth}, call.columns, b, 1.0f);
  for (int64_t first = begin; first < end; first += kRowsAtOnce) {
    const int64_t rows = at_most(end - first, kRowsAtOnce);
    multiply<false>({a[first], a.columns, 1}, b, {c[first], c.columns}, rows, call.depth);
    for (int64_t row = first; call.bias && row < first + rows; ++row) {
      for (int64_t column = 0; column < c.columns; column += kLanes)
        store(c[row], Whole{column}, load(c[row], Whole{column}) + load(call.bias, Whole{column}));
    }
  }
}

}  // namespace
}  // namespace megadeep::cpu
