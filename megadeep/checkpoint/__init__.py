"""Whole-model names to shards on disk, and back onto any layout. docs/checkpoint-format.md is the format."""
