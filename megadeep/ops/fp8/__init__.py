"""FP8 GEMMs with a power-of-two scale for each row: the format, its casts, and the weights' copies."""
