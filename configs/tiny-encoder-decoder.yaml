# A 6+6-layer DeepNorm encoder-decoder that learns to put the vowels back into English phrases on a laptop.
run:
  dir: runs/tiny-encoder-decoder
model:
  arch: encoder-decoder
  encoder_layers: 6
  layers: 6
  hidden: 64
  heads: 4
  residual: deepnorm
data:
  train: builtin:python-docs-pairs
  seq_len: 48
train:
  steps: 400
  global_batch: 16
  micro_batch: 4
  eval_every: 100
optimizer:
  lr: 4e-3
  min_lr: 4e-4
  warmup_steps: 20
