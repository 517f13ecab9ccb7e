"""Steps the real engine as one rank of each stage of a large job, on a stand-in GPU that holds no values.

    python -m benchmarks.dry_run deep-7b [key=value ...] --devices 64 [--json]

It counts what the ranks ask of their GPUs, and replays that through the model of an H100 cluster in
megadeep/plan/hardware.py. The counts are exact, and the times are estimates. See docs/planning.md.
"""
