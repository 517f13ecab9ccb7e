"""Megatron-LM's flags, and those that Megatron-DeepSpeed adds."""
