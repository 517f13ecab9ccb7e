"""What a run will need, from arithmetic alone. Nothing here imports torch, so it answers at once."""
