"""The manual's snippets as printed, and `lm_eval` on an export."""

import json
import re
import sys
from pathlib import Path

import pytest
import torch

import megadeep
from tests.commands import call, run
from tests.export.support import BESIDE, transformers_environment
from tests.runs import train

pytestmark = pytest.mark.slow

PAGE = (Path(__file__).parents[2] / "docs/export.md").read_text()
SHAPE = {"model.layers": 2, "train.steps": 2, "data.seq_len": 64}
QUESTIONS = [
    {"question": "The for ", "choices": ["statement", "xyz"], "answer": 0},
    {"question": "A ", "choices": ["qq", "class"], "answer": 1},
]
TASK = """task: toy
dataset_path: json
dataset_kwargs: {data_files: {test: questions.jsonl}}
test_split: test
output_type: multiple_choice
doc_to_text: question
doc_to_choice: choices
doc_to_target: answer
target_delimiter: ""
metric_list: [{metric: acc}]
"""


@pytest.fixture
def folder(capsys, tmp_path):
    for name, settings in {"tiny": {}, "skip": {"model.residual": "deepnorm-skip"}}.items():
        trained = train(tmp_path / name, SHAPE, settings).folder
        assert (
            call(capsys, "export", trained, tmp_path / f"{name}-hf", "--format=hf", "--custom-code")[0] == 0
        )
    return tmp_path


def test_the_manuals_snippets_run_as_printed(folder):
    snippets = [
        code for code in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL) if "transformers" in code
    ]
    environment = transformers_environment() | {"HF_MODULES_CACHE": str(folder / "modules")}
    status, out, err = run(sys.executable, "-c", "\n".join(snippets), cwd=folder, env=environment)
    assert (status, len(snippets), out.count("The class")) == (0, 2, 2), err


def test_lm_eval_gives_our_likelihoods(folder):
    if not (harness := BESIDE.with_name("lm_eval")).exists():
        pytest.skip("needs lm_eval, which `tests/run.sh --all` installs")
    (folder / "questions.jsonl").write_text("".join(json.dumps(each) + "\n" for each in QUESTIONS))
    (folder / "tasks").mkdir()
    (folder / "tasks/toy.yaml").write_text(TASK)
    (command,) = re.findall(r"^lm_eval (.*) --tasks", PAGE, re.MULTILINE)
    words = [*command.split(), "--tasks=toy", "--include_path=tasks", "--log_samples", "--output_path=out"]
    environment = transformers_environment() | {
        "PYTHONPATH": f"{BESIDE}:{harness}",
        "HF_HOME": str(folder / "hf"),
    }
    status, _, err = run(sys.executable, "-m", "lm_eval", *words, "--device=cpu", cwd=folder, env=environment)
    assert status == 0, err[-3000:]
    model = megadeep.load(folder / "tiny")

    def likelihood(question, choice):
        ids, count = (
            torch.tensor(list((question + choice).encode())),
            len(choice) + 1,
        )  # The space goes with it.
        return model(ids[None, :-1])[0].log_softmax(-1).gather(1, ids[1:, None])[-count:].sum().item()

    samples = map(json.loads, next(folder.glob("out/*/samples_toy*")).read_text().splitlines())
    found = [float(response[0]) for sample in samples for response in sample["filtered_resps"]]
    expected = [likelihood(each["question"], choice) for each in QUESTIONS for choice in each["choices"]]
    assert found == pytest.approx(expected, rel=1e-4)
