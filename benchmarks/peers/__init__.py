"""Other ways to train the same decoder, for benchmarks and oracle tests. megadeep never imports them."""
