"""Users' files to documents."""
