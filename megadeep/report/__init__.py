"""Compares runs from their logs, in `megadeep report`'s self-contained HTML page or its JSON summary."""
