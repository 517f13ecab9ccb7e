"""Which tests tests/run.sh picks, and which skips CI accepts."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
SKIPS = """import pytest
def test_service(): pytest.skip("needs sshd")
@pytest.mark.skipif(True, reason="needs chromium")
def test_marked(): pass
def test_gpu(): pytest.skip("needs a CUDA device")
def test_data(): pytest.skip("../shared/data is absent")
@pytest.mark.xfail
def test_known(): assert False
"""


@pytest.mark.parametrize(
    ("ci", "summary"), [("", "5 skipped, 1 xfailed"), ("true", "1 failed, 2 skipped, 1 xfailed, 2 errors")]
)
def test_under_ci_a_missing_service_or_package_fails(tmp_path, ci, summary):
    shutil.copy(HERE / "conftest.py", tmp_path)
    (tmp_path / "test_a.py").write_text(SKIPS)
    (tmp_path / "test_b.py").write_text("import pytest\npytest.importorskip('absent_package')")
    command = [sys.executable, "-m", "pytest", "-q", "--continue-on-collection-errors"]
    env = os.environ | {"CI": ci, "PYTEST_ADDOPTS": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.stdout.splitlines()[-1].startswith(summary), done.stdout


@pytest.mark.parametrize(
    ("words", "passed"),
    [
        ("", "-m not slow"),
        ("--all -x", "-x"),
        ("tests/ops", "-m not slow tests/ops"),
        ("tests/ops/test_a.py::test_b", "tests/ops/test_a.py::test_b"),
        ("--ignore tests/ops/test_a.py", "-m not slow --ignore tests/ops/test_a.py"),
        ("-m slow", "-m slow"),
        ("--torch 2.8", "-m not slow tests/checkpoint tests/engine tests/ops tests/train"),
        ("--torch=2.10 --python 3.12 --all tests/ops", "tests/ops"),
    ],
)
def test_the_script_picks_the_tier(tmp_path, words, passed):
    setup = 'install_once() { :; }; PATH=$PWD:$PATH; echo "[$torch]"'
    files = {"launch/environment.sh": setup, "tests/other_torch.sh": setup, "tests/ops/test_a.py": ""}
    programs = {"pytest": '#!/bin/sh\nshift 2; echo "$@"', "python": "#!/bin/sh"}
    for name, text in (files | programs).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    for name in programs:
        (tmp_path / name).chmod(0o755)
    script = shutil.copy(HERE / "run.sh", tmp_path / "tests")
    torch = "".join(re.findall(r"torch.([\d.]+)", words))
    assert subprocess.check_output([script, *words.split()], text=True) == f"[{torch}]\n{passed}\n"
