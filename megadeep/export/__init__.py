"""Checkpoints out of the trainer: as a module, or as whole tensors."""
