import math
import sys
from collections import Counter
from pydoc_data.topics import topics

import pytest

from megadeep.config.loading import shipped_configs
from tests.commands import MEGADEEP, run
from tests.runs import events, lines

pytestmark = pytest.mark.slow


def test_the_quickstart_run_learns_far_more_than_letter_frequencies(tmp_path):
    counts = Counter("".join(topics.values()).encode())
    unigram_entropy = -sum(n / counts.total() * math.log(n / counts.total()) for n in counts.values())
    settings = ["parallel.pipeline=2", "run.device=cpu", f"run.dir={tmp_path}"]
    through_a_pipe = [
        "bash",
        "-c",
        '"$1" -m megadeep train <(cat configs/tiny.yaml) "${@:2}"',
        "-",
        sys.executable,
    ]
    status, _, err = run(*through_a_pipe, *settings, timeout=900)
    assert status == 0, err
    assert events(tmp_path, "start")[0]["kernels"] == "native"
    assert not events(tmp_path, "spike") + events(tmp_path, "plateau")
    assert lines(tmp_path / "metrics.jsonl")[-1]["valid_loss"] <= unigram_entropy - 0.8


@pytest.mark.parametrize("name", [name for name in shipped_configs() if name.startswith("tiny-")])
def test_the_other_tiny_configs_raise_no_alarm(tmp_path, name):
    status, _, err = run(*MEGADEEP, "train", name, "run.device=cpu", f"run.dir={tmp_path}", timeout=900)
    assert (status, err) == (0, "")
    assert {event["event"] for event in lines(tmp_path / "events.jsonl")} == {"start", "save", "end"}
