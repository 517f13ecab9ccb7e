"""A training job: its processes, its run folder and its step loop."""
