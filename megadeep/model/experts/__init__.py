"""A mixture of experts: its module, its tuned passes, and what keeps its experts' loads even."""
