"""The launch scripts, which an install carries as `megadeep.launch`."""
