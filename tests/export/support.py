import json
import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

# tests/run.sh puts it apart, with the older `tokenizers` that it insists on.
BESIDE = Path(sys.prefix, "transformers")


def transformers_environment():
    if not BESIDE.exists() and find_spec("transformers") is None:
        pytest.skip("needs transformers")
    return {"PYTHONPATH": str(BESIDE), "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}


def ask_transformers(questions, offline=True):
    command = [sys.executable, Path(__file__).with_name("in_transformers.py")]
    with tempfile.TemporaryDirectory() as modules:
        env = (
            os.environ
            | transformers_environment()
            | {"HF_MODULES_CACHE": modules, "HF_HUB_OFFLINE": f"{offline:d}"}
        )
        done = subprocess.run(
            command, input=json.dumps(questions, default=str), env=env, capture_output=True, text=True
        )
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)
