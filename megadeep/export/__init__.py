"""Checkpoints out of the trainer: as a module, as whole tensors, or as a Hugging Face model."""
