# The published DeepNorm block with AdamW, at tiny's size: the base of the benchmarks and of the tests.
run:
  dir: runs/published
model:
  layers: 24
  hidden: 64
  heads: 4
  residual: deepnorm
data:
  train: builtin:python-docs
  seq_len: 64
train:
  steps: 300
  global_batch: 16
  micro_batch: 4
  eval_every: 100
optimizer:
  lr: 4e-3
  min_lr: 4e-4
  warmup_steps: 20
