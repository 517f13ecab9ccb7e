"""Which sample comes next: blends, shuffles and each source's position."""
