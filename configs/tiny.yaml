# A 24-layer DeepNorm decoder, x' = Norm(α·x + F(x)), that learns English bytes on a laptop.
extends: recommended
run:
  dir: runs/tiny
model:
  layers: 24
  hidden: 64
  heads: 4
data:
  train: builtin:python-docs
  seq_len: 64
train:
  steps: 200
  global_batch: 16
  micro_batch: 4
  eval_every: 100
