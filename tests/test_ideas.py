"""The page "Trying an idea", as printed."""

import re
from pathlib import Path

import pytest

from tests.commands import run
from tests.runs import column

ROOT = Path(__file__).parent.parent


@pytest.mark.slow
def test_the_page(tmp_path):
    for language, code in re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/ideas.md").read_text(), re.DOTALL):
        if language == "python":
            with open(tmp_path / "mine.py", "a") as file:
                file.write(code)
        else:
            status, out, err = run("bash", "-ec", code, cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": ""})
            assert (status, "warning" in out + err) == (0, False), out + err
    losses = {folder.name: column(folder, "loss") for folder in (tmp_path / "runs").iterdir()}
    assert len(losses) == 5 and all(each[-1] < each[0] for each in losses.values())
    assert losses["gates"][0] < losses["baseline"][0] - 1
