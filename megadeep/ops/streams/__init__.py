"""The fused op between two sublayers of a model with several residual streams: one writes, the next reads."""
