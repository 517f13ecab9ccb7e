"""Launches the kernels of csrc/elementwise.h. They trust their arguments, so those are checked here."""
