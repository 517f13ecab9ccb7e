# nanoGPT's CPU recipe for Shakespeare's characters (4 layers × 128, 2,000 steps of 12 × 64), with Muon.
# Give Andrej Karpathy's tinyshakespeare as data.train=input.txt; the last tenth is for validation.
run:
  dir: runs/nanogpt-cpu
model:
  layers: 4
  hidden: 128
  heads: 4
  bias: false
  beta_placement: output
data:
  train: input.txt
  valid: 0.1
  valid_samples: null
  seq_len: 64
train:
  steps: 2000
  global_batch: 12
  micro_batch: 12
  eval_every: 500
optimizer:
  name: muon
  lr: 5e-3
  min_lr: 5e-4
  warmup_steps: 100
  betas: [0.9, 0.99]
  weight_decay: 0.1
