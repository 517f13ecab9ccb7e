# A 144-layer decoder of about 7B parameters, with modern blocks. The training settings are a starting point.
# Give your own data: data.train=PREFIX data.tokenizer=PREFIX.tokenizer.json, from `megadeep prepare`.
run:
  dir: runs/deep-7b
model:
  layers: 144
  hidden: 2048
  heads: 16
  kv_heads: 8
  ffn_hidden: 5632
  activation: swiglu
  positions: rope
  norm: rmsnorm
  tie_embeddings: false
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
  lr: 3e-4
  min_lr: 3e-5
  warmup_steps: 2000
  betas: [0.9, 0.95]
  weight_decay: 0.1
