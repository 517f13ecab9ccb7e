# The same block without biases, trained with Muon.
extends: adamw.yaml
model: {bias: false}
optimizer: {name: muon}
