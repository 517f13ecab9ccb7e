# The task of docs/streams.md: 8.2M characters of a dictionary, none of them read twice.
extends: task-recommended.yaml
model: {head_dim: 16}
data: {train: gcide.txt, tokenizer: characters.json, valid: 0.01, valid_samples: 2048}
train: {steps: 4000, global_batch: 32, micro_batch: 32, eval_every: 1000, precision: bf16}
