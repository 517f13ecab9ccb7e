# deep-1b with the recipe that measures best (docs/scaling.md), on a block that transformers' MiniMax class holds.
# Give your own data: data.train=PREFIX data.tokenizer=PREFIX.tokenizer.json, from `megadeep prepare`.
extends: deep-1b
run:
  dir: runs/deep-1b-muon
model:
  ffn_hidden: 2048
  activation: swiglu
  positions: rope
  norm: rmsnorm
  beta_placement: output
  bias: false
  embed_norm: true
optimizer:
  name: muon
  lr: 5e-3  # half the best rate of the measured runs, which are far shorter
  min_lr: 5e-4
  base_hidden: 32
  weight_decay: 0.01
