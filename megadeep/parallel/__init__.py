"""Ranks, collectives, split layers, and the record of which part of a tensor a rank holds."""
