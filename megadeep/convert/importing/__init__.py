"""`megadeep import`: from a Hugging Face model, or one of our exports, to a run folder."""
