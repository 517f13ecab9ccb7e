"""The tutorial as printed, on other text and with a fiftieth of its tokens."""

import re
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest

from tests.commands import run
from tests.runs import events

FILES = {"jinja": "chat.jinja", "yaml": "programme.yaml"}


@pytest.mark.slow
def test_the_tutorial(tmp_path):
    words = " ".join(sorted(topics.values())).upper().split()
    speeches = (f"{words[n]}:\n{' '.join(words[n + 1 : n + 8])}" for n in range(0, 8 * 5500, 8))
    (tmp_path / "input.txt").write_text("\n\n".join(speeches))
    page = (Path(__file__).parent.parent / "docs/tutorial.md").read_text().replace("every: 25", "every: 2")
    page = re.sub(r"tokens: ([\d.]+e\d)", lambda found: f"tokens: {float(found[1]) / 50}", page)
    for language, code in re.findall(r"```(\w+)\n(?!curl)(.*?)```", page, re.DOTALL):
        if language in FILES:
            (tmp_path / FILES[language]).write_text(code)
            continue
        shell = ["bash", "-ec"] if language == "sh" else [sys.executable, "-c"]
        status, out, err = run(*shell, code, cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": ""})
        assert status == 0, out + err
    assert [event["phase"] for event in events(tmp_path / "runs/programme", "phase")] == [2, 3, 4, 5]
    assert "MiniMaxForCausalLM" in out
