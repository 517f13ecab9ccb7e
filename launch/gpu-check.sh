#!/usr/bin/env bash
# Accepts a GPU host in under 10 minutes, and writes its figures to OUT. See docs/gpus.md, or --help.
#   launch/gpu-check.sh OUT [PART...] [--bundle DIR] [--text FILE]
# PYTHON names the interpreter that has the host's torch.
set -euo pipefail
checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
if [[ ! -d $checkout/benchmarks/gpu_check || ! -d $checkout/tests/gpu ]]; then
    echo "error: run this script from a checkout, or from the bundle's unpacked megadeep-*.tar.gz: it needs tests/" >&2
    exit 2
fi
python=${PYTHON:-python3}
"$python" -c 'import sys; sys.exit(sys.version_info < (3, 11) and "error: megadeep needs Python 3.11 or newer")'
PYTHONPATH=$checkout${PYTHONPATH:+:$PYTHONPATH} exec "$python" -P -m benchmarks.gpu_check "$@"
