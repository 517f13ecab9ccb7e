# A 72-layer mixture of about 30B parameters. A token passes through 3B: 4 of 64 experts, and a shared one.
# Give your own data: data.train=PREFIX data.tokenizer=PREFIX.tokenizer.json, from `megadeep prepare`.
extends: recommended
model:
  layers: 72
  hidden: 2048
  heads: 16
  kv_heads: 4
  ffn_hidden: 5120
  experts: {count: 64, active: 4, shared: 1, ffn_hidden: 1024, dense_layers: 1, scores: sigmoid}
data:
  train: data/corpus
  valid: 0.0001
  seq_len: 4096
parallel:
  expert: 8
  pipeline: 2
  schedule: interleaved
  chunks: 4
train:
  steps: 70000
  global_batch: 1024
  micro_batch: 1
  z_loss: 1e-4
  eval_every: 1000
optimizer:
  betas: [0.9, 0.95]
