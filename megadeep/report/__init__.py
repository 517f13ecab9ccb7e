"""Builds `megadeep report`'s self-contained HTML page from the logs of one or more runs."""
