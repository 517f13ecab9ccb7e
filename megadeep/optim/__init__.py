"""Optimizer state: flat buffers, gradient reduction, AdamW and the learning-rate schedule."""
