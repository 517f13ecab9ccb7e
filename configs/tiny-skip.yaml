# tiny with the norm on the skip path: x' = α·LN(x) + F(x).
extends: tiny
run:
  dir: runs/tiny-skip
model:
  residual: deepnorm-skip
optimizer:
  lr: 2e-3
  min_lr: 2e-4
  depth_scaling: fitted  # which this learning rate was tuned with
