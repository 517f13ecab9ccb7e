# A 128-layer decoder of about 1B parameters with a 50,000-id tokenizer. The training settings are a starting point.
# Give your own data: data.train=PREFIX data.tokenizer=PREFIX.tokenizer.json, from `megadeep prepare`.
run:
  dir: runs/deep-1b
model:
  layers: 128
  hidden: 768
  heads: 12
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
  lr: 5e-4
  min_lr: 5e-5
  warmup_steps: 1000
  betas: [0.9, 0.95]
  weight_decay: 0.1
