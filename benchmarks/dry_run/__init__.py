"""Steps the real engine as one rank of each stage of a large job, on a stand-in GPU that holds no values.

    python -m benchmarks.dry_run deep-7b [key=value ...] --devices 64 [--json]

It counts what the ranks ask of their GPUs, and replays that through megadeep/plan/replay.py, as `plan`
does with the events that it counts. The counts are exact, and the times are estimates.
See docs/planning.md.
"""
