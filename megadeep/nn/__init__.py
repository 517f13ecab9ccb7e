"""DeepNorm for any PyTorch model."""
