# The block, optimizer and schedule that measure best (docs/scaling.md). Extend it, and add four keys:
#
#   extends: recommended
#   model: {layers: 48, hidden: 256}
#   data: {train: corpus.txt}
#   train: {steps: 2000}
#
# The heads, the sequence length, the batch, the learning rate and the warm-up follow from the model's size.
model:
  positions: rope
  activation: swiglu
  ffn_ratio: 2.75  # about the parameters of a GELU feed-forward of 4
  norm: rmsnorm
  bias: false
  embed_norm: true
  tie_embeddings: false
  beta_placement: output
optimizer:
  name: muon
  base_hidden: 32
  schedule: linear
