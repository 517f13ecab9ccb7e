"""Export to Hugging Face. docs/export.md explains how α folds into the weights."""
