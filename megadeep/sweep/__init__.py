"""Trains one run for each combination of some settings, on this machine or as a Slurm job array."""
