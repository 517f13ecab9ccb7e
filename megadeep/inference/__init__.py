"""Using a checkpoint without the trainer: its loss on data, and the text that it writes."""
