"""Megatron-LM's flags and DeepSpeed's config as megadeep's settings. docs/migrating.md is its manual."""
