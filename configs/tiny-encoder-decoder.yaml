# A 4+4-layer DeepNorm encoder-decoder that learns to put the vowels back into English phrases on a laptop.
extends: tiny
run:
  dir: runs/tiny-encoder-decoder
model:
  arch: encoder-decoder
  encoder_layers: 4
  layers: 4
data:
  train: builtin:python-docs-pairs
  seq_len: 32
train:
  steps: 500
  micro_batch: 8
