# DeepNet's published block with AdamW, which most studies start from.
extends: task.yaml
model: {heads: 2}
optimizer: {lr: 1e-2, min_lr: 0, warmup_steps: 50}
