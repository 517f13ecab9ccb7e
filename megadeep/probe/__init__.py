"""The first steps at a config's real depth, in one process."""
