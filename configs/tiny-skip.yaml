# tiny.yaml with the norm on the skip path: x' = α·LN(x) + F(x).
run:
  dir: runs/tiny-skip
model:
  layers: 24
  hidden: 64
  heads: 4
  residual: deepnorm-skip
data:
  train: builtin:python-docs
  seq_len: 64
train:
  steps: 300
  global_batch: 16
  micro_batch: 4
  eval_every: 100
optimizer:
  lr: 2e-3
  min_lr: 2e-4
  warmup_steps: 20
