"""The README's commands, run as printed in one folder, but for the install."""

import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.commands import run
from tests.runs import column, events, lines

ROOT = Path(__file__).parent.parent


@pytest.mark.slow
def test_the_readmes_commands(tmp_path):
    for name in ("launch", "configs"):
        shutil.copytree(ROOT / name, tmp_path / name)
    for done_already in ("launch/environment.sh", ".venv/bin/activate", "tests/run.sh"):
        (tmp_path / done_already).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / done_already).write_text("")
        (tmp_path / done_already).chmod(0o755)
    (tmp_path / "mine.yaml").write_text(
        re.search(r"```yaml\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    )
    blocks = re.findall(r"```(sh|python)\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    for language, code in blocks:
        shell = ["bash", "-ec"] if language == "sh" else [sys.executable, "-c"]
        status, out, err = run(*shell, code, cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": ""}, timeout=1500)
        assert status == 0, out + err

    runs = tmp_path / "runs"
    for name, most in {"tiny": 2.0, "tiny-skip": 2.0}.items():
        assert lines(runs / name / "metrics.jsonl")[-1]["valid_loss"] < most
    assert events(runs / "tiny", "start")[0]["kernels"] == "native"
    for name in ("tiny", "tiny-skip", "short"):
        assert [event["event"] for event in lines(runs / name / "events.jsonl")] == ["start", "save", "end"]
    (start,) = events(runs / "eight", "start")
    assert (start["ranks"], start["kernels"], len(list(runs.glob("eight/logs/rank-*")))) == (8, "native", 8)
    assert column(runs / "eight", "loss") == pytest.approx(column(runs / "tiny", "loss")[:20], rel=1e-4)
    assert (tmp_path / "report.html").exists() and (tmp_path / "tiny-hf/model.safetensors").exists()
    deep, wide = (
        lines(runs / name / "metrics.jsonl")[-1]["wrong/hops-8"] for name in ("tiny-hops", "wide-hops")
    )
    assert deep < 0.05 and wide > 0.5
