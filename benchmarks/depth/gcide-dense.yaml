# The task of docs/experts.md: 2M characters, none read twice. The 3 units beyond 64 make up for a router.
extends: gcide.yaml
model: {hidden: 16, ffn_hidden: 67}
train: {steps: 1000, precision: fp32}
