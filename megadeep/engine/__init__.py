"""The only importer of DeepSpeed, whose engine runs the pipeline."""
