# A 12-layer DeepNorm encoder that learns to fill in masked English bytes on a laptop.
run:
  dir: runs/tiny-encoder
model:
  arch: encoder
  layers: 12
  hidden: 64
  heads: 4
  residual: deepnorm
  positions: rope  # With learned positions, a short run ends before it finds a byte's neighbours.
data:
  train: builtin:python-docs
  seq_len: 64
  mask_rate: 0.15
train:
  steps: 400
  global_batch: 16
  micro_batch: 4
  eval_every: 100
optimizer:
  lr: 4e-3
  min_lr: 4e-4
  warmup_steps: 20
