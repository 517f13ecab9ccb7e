"""The only importer of DeepSpeed, which schedules the pipeline and shards the optimizer."""
