"""Runs kernels once against their formulas, before a run trusts them."""
