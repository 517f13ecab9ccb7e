"""Whether depth pays: validation losses by rule, optimizer, depth and width."""
