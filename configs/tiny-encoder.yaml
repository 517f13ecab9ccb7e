# A 12-layer DeepNorm encoder that learns to fill in masked English bytes on a laptop.
extends: tiny
run:
  dir: runs/tiny-encoder
model:
  arch: encoder
  layers: 12
data:
  seq_len: 32
  mask_rate: 0.15
train:
  steps: 400
  global_batch: 24
  micro_batch: 12
