"""Megatron's indexed dataset: .bin and .idx."""
