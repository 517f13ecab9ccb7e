# deep-7b on 64 GPUs, whose sequences grow from 4,096 to 131,072 tokens. The settings are a starting point.
# Give your own data, as for deep-7b. The later phases need long documents, so let them set data.train too.
extends: deep-7b
run:
  dir: runs/deep-7b-128k
model:
  rope_base: 5e5
parallel:
  pipeline: 2
  data: 32
phases:
  - after_step: 64000
    set:
      data.seq_len: 32768
      model.rope_scaling: {type: llama3, factor: 8, original_length: 4096}
      train.global_batch: 128
      parallel.context: 8
      parallel.data: null
  - after_step: 68000
    set:
      data.seq_len: 131072
      model.rope_scaling: {type: llama3, factor: 32, original_length: 4096}
      train.global_batch: 32
      parallel.context: 32
