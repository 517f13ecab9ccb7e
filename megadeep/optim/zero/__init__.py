"""ZeRO stages 2 and 3, and offload: a rank holds only a few buckets whole at a time."""
