"""Export to stock Hugging Face classes. docs/export.md explains how α folds into the weights."""
