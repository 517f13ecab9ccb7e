# A 24-layer DeepNorm decoder, x' = LN(α·x + F(x)), that learns English bytes on a laptop.
run:
  dir: runs/tiny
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
