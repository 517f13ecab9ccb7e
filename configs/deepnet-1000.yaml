# The shape of DeepNet's 1,000-layer translator (arXiv 2203.00555). The training settings are a starting point.
# Give your own data: data.train=PREFIX data.tokenizer=PREFIX.tokenizer.json, from `megadeep prepare`.
extends: deepnet-200
run:
  dir: runs/deepnet-1000
model:
  encoder_layers: 500
  layers: 500
  hidden: 512
  ffn_hidden: 2048
  heads: 8
parallel:
  recompute: full
train:
  micro_batch: 64
