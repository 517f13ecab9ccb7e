# deep-1b's size and batch with the recommended recipe, on a block that transformers' MiniMax class holds.
# Give your own data: data.train=PREFIX data.tokenizer=PREFIX.tokenizer.json, from `megadeep prepare`.
extends: recommended
model:
  layers: 128
  hidden: 768
  heads: 12
  ffn_hidden: 2048
  tie_embeddings: true
data:
  train: data/corpus
  valid: 0.001
  seq_len: 2048
train:
  steps: 40000
  global_batch: 256
  micro_batch: 4
  eval_every: 1000
optimizer:
  betas: [0.9, 0.95]
