# A 12-layer DeepNorm encoder that learns to fill in masked English bytes on a laptop.
extends: tiny
run:
  dir: runs/tiny-encoder
model:
  arch: encoder
  layers: 12
  positions: rope  # These two let so short a run get past counting bytes.
  tie_embeddings: false
data:
  seq_len: 32
  mask_rate: 0.15
train:
  steps: 400
  global_batch: 24
  micro_batch: 12
optimizer:
  lr: 2e-3
  min_lr: 2e-4
  warmup_steps: 40
  depth_scaling: fitted  # which this learning rate was tuned with
