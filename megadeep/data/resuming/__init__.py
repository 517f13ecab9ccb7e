"""Going on from a checkpoint: each shard is found by its content, and keeps its position."""
