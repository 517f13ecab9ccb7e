# gcide-dense.yaml as a mixture, with as many active parameters.
extends: gcide-dense.yaml
model:
  experts: {count: 8, active: 2, ffn_hidden: 32}
monitor: {layers_every: 20}
