# tiny with the norm on the skip path: x' = α·Norm(x) + F(x).
extends: tiny
run:
  dir: runs/tiny-skip
model:
  residual: deepnorm-skip
