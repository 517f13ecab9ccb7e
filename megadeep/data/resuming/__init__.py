"""Resumes the data from a checkpoint. Each shard is recognised by its content, and keeps its position."""
