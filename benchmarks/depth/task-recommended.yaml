# The task of task.yaml, with the recommended block, optimizer and schedule.
extends: recommended
model: {layers: 16, hidden: 32}
data: {train: input.txt, valid: 0.1, valid_samples: 512, seq_len: 64}
train: {steps: 1000, global_batch: 8, micro_batch: 8}
checkpoint: {every: 0, every_minutes: 10, keep: 1}
monitor: {layers_every: 0, on_spike: ignore}  # A rollback would hide a rate that is too high.
