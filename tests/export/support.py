import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

# tests/run.sh puts it apart, with the older `tokenizers` that it insists on.
BESIDE = Path(sys.prefix, "transformers")


def transformers_environment():
    if not BESIDE.exists() and find_spec("transformers") is None:
        pytest.skip("needs transformers")
    return {"PYTHONPATH": str(BESIDE), "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}


def ask_transformers(questions):
    command = [sys.executable, Path(__file__).with_name("in_transformers.py")]
    options = {"env": os.environ | transformers_environment(), "capture_output": True, "text": True}
    done = subprocess.run(command, input=json.dumps(questions, default=str), **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)
