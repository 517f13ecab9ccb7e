// The parts of a layer's branches that PyTorch is slow at on a CPU: attention and some products.
#pragma once

#include <cstdint>

namespace megadeep::cpu {

// A token is a row. Its heads lie side by side; in `kv`, all keys come before all values.
struct Attention {
  int64_t batch, queries, keys;
  int64_t heads, key_heads, width;
  int64_t q_stride, kv_stride, kv_column;
  int64_t mask_rows;  // of each sequence's additive mask: 1, or `queries`
  bool causal, bfloat16;
};

struct AttentionBuffers {
  const void *q, *kv;
  const void* mask;      // optional
  const int32_t* spans;  // optional, [batch][queries][2]: each query's first key, and the end of its keys
  void* out;             // backward reads its gradient from here
  void *grad_q, *grad_kv;
};

// c is [rows][columns]. The sizes of the weight's side are multiples of 16.
struct Product {
  enum Form {
    kPlain,              // c = a b + bias
    kTransposedRight,    // c = a b' + bias
    kAddTransposedLeft,  // c += a' b, and bias += the sums of a's columns
  } form;
  int64_t rows, depth, columns;
  bool bfloat16;           // of everything but the sums that kAddTransposedLeft adds to, which are fp32
  void *a, *b, *bias, *c;  // bias is optional
};

// A Product for each group of tokens, with that group's own weight or weight's gradient. Those lie back to
// back. `rows`, or `depth` in kAddTransposedLeft, counts all groups' tokens.
struct GroupedProduct {
  int form;
  int64_t rows, depth, columns;
  bool bfloat16;
  int64_t groups;
  char *a, *b, *c;
  const int32_t* ends;  // [groups]: the token at which each ends
};

// A part of a product's result. It starts at multiples of 16.
struct Tile {
  int64_t row, rows, column, columns;
};

// An attention task is one key head of one sequence.
struct BranchKernels {
  int64_t (*attention_scratch)(const Attention&);
  void (*attention)(const Attention&, const AttentionBuffers&, int64_t task, float* scratch);
  int64_t (*product_scratch)(const Product&, int64_t tile_rows);
  void (*product)(const Product&, Tile, float* scratch);
};

// setup.py compiles branches.cpp once for each of these that the platform has.
extern const BranchKernels kBaselineBranches, kAvx2Branches, kAvx512Branches, kAvx512Bf16Branches;

}  // namespace megadeep::cpu
