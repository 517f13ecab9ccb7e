# `tiny` as a mixture: each token goes to 2 of 8 experts, which add up to about the width of its feed-forward.
extends: tiny

run:
  dir: runs/tiny-moe

model:
  experts: {count: 8, active: 2, ffn_hidden: 96}
