# The shape of DeepNet's 200-layer translator (arXiv 2203.00555). The training settings are a starting point.
# Give your own data: data.train=PREFIX data.tokenizer=PREFIX.tokenizer.json, from `megadeep prepare`.
run:
  dir: runs/deepnet-200
model:
  arch: encoder-decoder
  encoder_layers: 100
  layers: 100
  hidden: 1024
  ffn_hidden: 4096
  heads: 16
  dropout: 0.1
data:
  train: data/pairs
  valid: 0.001
  seq_len: 128
train:
  steps: 100000
  global_batch: 4096
  micro_batch: 32
  label_smoothing: 0.1
  eval_every: 1000
optimizer:
  lr: 5e-4
  warmup_steps: 4000
  schedule: inverse-sqrt
  weight_decay: 0.0
