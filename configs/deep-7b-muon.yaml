# deep-7b's size and layout with the recommended recipe, on a block that transformers' MiniMax class holds.
# Give your own data: data.train=PREFIX data.tokenizer=PREFIX.tokenizer.json, from `megadeep prepare`.
extends: recommended
model:
  layers: 144
  hidden: 2048
  heads: 16
  kv_heads: 8
  ffn_hidden: 5632
data:
  train: data/corpus
  valid: 0.0001
  seq_len: 4096
parallel:
  pipeline: 4
  schedule: zero-bubble
  chunks: 4
train:
  steps: 70000
  global_batch: 512
  micro_batch: 1
  z_loss: 1e-4
  eval_every: 1000
optimizer:
  betas: [0.9, 0.95]
