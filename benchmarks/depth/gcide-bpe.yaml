# The same dictionary once through, as 15.2M tokens of a 5,000-entry BPE.
extends: gcide.yaml
model: {tie_embeddings: true}  # Two tables would be most of a model of 2M parameters.
data: {tokenizer: gpt2-tiny-vocab.json, seq_len: 128, valid_samples: 1024}
train: {steps: 3700, global_batch: 32, micro_batch: 8}
