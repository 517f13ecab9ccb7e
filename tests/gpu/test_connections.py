"""Which NCCL back end a job asks for, and that it has connected everything before its first step."""

import json

import pytest
import torch.distributed as dist

from megadeep.cli.main import main
from megadeep.engine.evaluation import Evaluator
from megadeep.runtime.process_group import nccl_backend, process_groups
from tests import standin
from tests.engine.test_families import PAIRS
from tests.gpu.support import BF16, BRIEF, GPU, Counted, as_launched, standin_only
from tests.ranks import on_ranks
from tests.runs import build_phase, events, layout, small_config, train

pytestmark = standin_only
SHORT = BRIEF | GPU | {"model.layers": 6, "train.steps": 2, "train.micro_batch": 2}
MUON, SEQUENCE = {"optimizer.name": "muon"}, {"parallel.sequence": True}
LAYOUTS = {
    "2 × 2 × 2 with Muon": layout(2, 2, 2) | MUON | BF16,
    "interleaved": layout(pipeline=3) | {"parallel.schedule": "interleaved"},
    "zero-bubble, sequence": layout(2, 2) | SEQUENCE | BF16 | {"parallel.schedule": "zero-bubble"},
    "dualpipev, pairs": PAIRS | layout(2, 2) | BF16 | {"parallel.schedule": "dualpipev", "train.steps": 2},
    "plain PyTorch": layout(2, data=2) | SEQUENCE | BF16 | {"run.kernels": "torch"},
    "a phase on another layout": layout(pipeline=4)
    | {
        "phases": [{"after_step": 1, "set": layout(2, data=2) | {"data.seq_len": 8}}],
        "model.positions": "rope",
    },
}


def _groups_and_backend(world, config):
    build_phase(world, config)
    return len([group for group in process_groups() if dist.get_backend(group) == "standin"]), nccl_backend()


@pytest.mark.slow
@pytest.mark.parametrize(("variables", "name"), [({}, "nccl"), ({"STANDIN_NCCL2": "1"}, "nccl-legacy")])
def test_every_group_gets_torchs_first_nccl_back_end(tmp_path, monkeypatch, variables, name):
    """The stand-in refuses to make a group under the other name."""
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    config = small_config(tmp_path, SHORT, layout(pipeline=2))
    for groups, backend in on_ranks(2, _groups_and_backend, config, device="cuda"):
        assert (groups, backend) == (5, name)


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYOUTS)
def test_no_step_is_the_first_to_use_a_link_or_a_collective(tmp_path, name):
    run = train(tmp_path, SHORT, LAYOUTS[name], callbacks=[Counted("nccl", "connect", "max_ctas")])
    assert all(run.column("nccl")) and run.column("connect") == [[], []]
    if LAYOUTS[name].get("parallel.pipeline", 1) > 1:  # A waiting receive must not hold many SMs.
        assert set(run.column("max_ctas")[0]) == {"send: 4", "recv: 4"}


def _steps(world, config, connects):
    from megadeep.engine.engine import Engine

    if not connects:
        Engine.connect = lambda engine: None
    phase = build_phase(world, config)
    with standin.counted() as counts:
        results = [phase.engine.step(phase.batches.for_step(step, 0), 1e-2)[:2] for step in (1, 2, 3)]
    return results, bool(counts["connect"])


@pytest.mark.slow
def test_connecting_changes_no_bit_of_the_losses(tmp_path):
    config = small_config(tmp_path, SHORT, MUON, layout(pipeline=2, data=2))
    (early, *_), (late, *_) = (on_ranks(4, _steps, config, on, device="cuda") for on in (True, False))
    assert (early[0], early[1], late[1]) == (late[0], False, True)


def _evaluate(words):
    summed_loss = Evaluator.summed_loss

    def checked(*arguments, **options):
        with standin.counted() as counts:
            result = summed_loss(*arguments, **options)
        assert counts["nccl"] and not counts["connect"], counts["connect"]
        return result

    Evaluator.summed_loss = checked
    main(words)


@pytest.mark.slow
def test_eval_connects_first_too_and_both_say_what_is_free(tmp_path):
    run = train(tmp_path / "run", SHORT, BF16)
    words = ["eval", str(run.folder), "--json", "--layers", "parallel.tensor=2", "data.valid_samples=2"]
    statuses, out, err = as_launched(tmp_path, 4, _evaluate, words)
    assert statuses == [0] * 4, err
    (start,) = events(run.folder, "start")
    trained, evaluated = start["gpu_memory"], json.loads(out)["gpu_memory"]
    assert trained["free"] < evaluated["free"] < evaluated["total"]
    assert trained["total"] - trained["free"] >= 16 * start["parameters"]
    assert "free on the fullest GPU" in run.output
