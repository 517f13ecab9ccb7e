# A 4+4-layer DeepNorm encoder-decoder that learns to put the vowels back into English phrases on a laptop.
extends: tiny
run:
  dir: runs/tiny-encoder-decoder
model:
  arch: encoder-decoder
  encoder_layers: 4
  layers: 4
  positions: rope  # These two let so short a run learn to read the source.
  tie_embeddings: false
data:
  train: builtin:python-docs-pairs
  seq_len: 32
train:
  steps: 500
  micro_batch: 8
optimizer:
  lr: 2e-3
  min_lr: 2e-4
  warmup_steps: 40
  depth_scaling: fitted  # which this learning rate was tuned with
