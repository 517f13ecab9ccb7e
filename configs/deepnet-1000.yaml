# The shape of DeepNet's 1,000-layer translator (arXiv 2203.00555). The training settings are a starting point.
# Give your own data: data.train=PREFIX data.tokenizer=PREFIX.tokenizer.json, from `megadeep prepare`.
run:
  dir: runs/deepnet-1000
model:
  arch: encoder-decoder
  encoder_layers: 500
  layers: 500
  hidden: 512
  ffn_hidden: 2048
  heads: 8
  dropout: 0.1
data:
  train: data/pairs
  valid: 0.001
  seq_len: 128
parallel:
  tensor: 2
  pipeline: 8
train:
  steps: 100000
  global_batch: 4096
  micro_batch: 16
  label_smoothing: 0.1
  eval_every: 1000
optimizer:
  lr: 5e-4
  warmup_steps: 4000
  schedule: inverse-sqrt
  weight_decay: 0.0
