#!/usr/bin/env bash
# Runs a command on stand-in GPUs, with every Python process that it starts. See docs/gpus.md.
#   tests/standin/run.sh megadeep train tiny run.device=cuda parallel.tensor=2 parallel.pipeline=2
set -euo pipefail
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
if (($# == 0)); then
    echo "usage: $0 COMMAND..." >&2
    exit 2
fi
if [[ -z ${VIRTUAL_ENV:-}${CONDA_PREFIX:-} && -d $here/../../.venv ]]; then
    PATH=$(cd "$here/../../.venv/bin" && pwd):$PATH
fi
python "$here/build.py"
PYTHONPATH=$here/site${PYTHONPATH:+:$PYTHONPATH} exec "$@"
