"""The tiny configs that the README's commands leave out."""

import pytest

from tests.commands import MEGADEEP, run
from tests.runs import lines


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tiny-encoder", "tiny-encoder-decoder"])
def test_they_raise_no_alarm(tmp_path, name):
    status, _, err = run(*MEGADEEP, "train", name, "run.device=cpu", f"run.dir={tmp_path}", timeout=900)
    assert (status, err) == (0, "")
    assert {event["event"] for event in lines(tmp_path / "events.jsonl")} == {"start", "save", "end"}
