"""The tiny configs that the README's commands leave out."""

import pytest

from tests.commands import MEGADEEP, run
from tests.runs import lines


@pytest.mark.slow
@pytest.mark.parametrize(("name", "most"), [("tiny-encoder", 2.0), ("tiny-encoder-decoder", 0.6)])
def test_they_learn_and_raise_no_alarm(tmp_path, name, most):
    status, _, err = run(*MEGADEEP, "train", name, "run.device=cpu", f"run.dir={tmp_path}", timeout=900)
    assert (status, err) == (0, "")
    assert {event["event"] for event in lines(tmp_path / "events.jsonl")} == {"start", "save", "end"}
    assert lines(tmp_path / "metrics.jsonl")[-1]["valid_loss"] < most
