"""Context parallelism: ranks that split the tokens of a micro-batch, and attention across them."""
