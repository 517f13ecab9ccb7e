# A task that needs depth (docs/hops.md). A wide model of the same size: model.layers=4 model.hidden=64
extends: recommended
run:
  dir: runs/tiny-hops
model:
  layers: 16
  hidden: 32
  ffn_ratio: 2.5  # a multiple of 16 at both widths, which the CPU's GEMM needs
data:
  train: builtin:hops
  seq_len: 64
train:
  steps: 5000
  global_batch: 16  # With 8, some seeds do not learn the eighth hop in time.
  micro_batch: 16
  precision: bf16  # On a CPU with bf16 instructions, it halves the time.
  eval_every: 1000
optimizer:
  lr: 1.0e-2
