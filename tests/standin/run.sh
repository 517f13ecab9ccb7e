#!/usr/bin/env bash
# Runs a command on stand-in GPUs, with every Python process that it starts. See docs/gpus.md.
#   tests/standin/run.sh megadeep train tiny run.device=cuda parallel.tensor=2 parallel.pipeline=2
set -euo pipefail
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
if (($# == 0)); then
    echo "usage: $0 COMMAND..." >&2
    exit 2
fi
# The checkout's environment, unless one with torch is active.
has_torch() { python -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec("torch"))' 2>/dev/null; }
has_torch || PATH=${here%/tests/standin}/.venv/bin:$PATH
if ! has_torch; then
    echo "error: no torch was found; activate an environment, or make .venv with tests/run.sh" >&2
    exit 2
fi
python "$here/build.py"
PYTHONPATH=$here/site${PYTHONPATH:+:$PYTHONPATH} exec "$@"
