"""Values that are not finite, copies that drift, and a loss that is stuck."""

import math
import random

import pytest

from megadeep.checkpoint.reader import Checkpoint
from megadeep.errors import RunError
from tests.runs import FEW_PASSES, assert_same_bits, events, layout, train

SPLIT = layout(2, 2) | FEW_PASSES | {"model.layers": 4}


def in_step(job, step):
    return job.engine.pipeline.global_steps == step - 1


def _nan_in_a_replicated_gradient(job):
    if job.world.rank == 3:
        block = job.engine.stage.blocks()["decoder", 2]
        gradient = block.ffn.rule.norm.weight.grad

        def poison(*hook):
            if in_step(job, 3):
                gradient.fill_(math.nan)

        block.register_forward_pre_hook(poison)


def _nan_in_an_activation(job):
    if job.world.rank == 1:
        up = job.engine.stage.blocks()["decoder", 1].ffn.sublayer.up
        step = job.engine.step

        def poisoned_step(*arguments):
            with up.register_forward_hook(lambda *hook: hook[2] * math.nan) as handle:
                if not in_step(job, 3):
                    handle.remove()
                return step(*arguments)

        job.engine.step = poisoned_step


@pytest.fixture(scope="module")
def two_steps(tmp_path_factory):
    return train(tmp_path_factory.mktemp("two"), SPLIT, {"train.stop_after": 2})


@pytest.mark.parametrize(
    ("poison", "phase", "layer"),
    [(_nan_in_a_replicated_gradient, "backward", 2), (_nan_in_an_activation, "forward", 1)],
)
def test_a_nan_on_one_rank_changes_no_weight_and_names_its_layer(tmp_path, two_steps, poison, phase, layer):
    poisoned = train(tmp_path, SPLIT, {"train.stop_after": 3}, before=poison)
    assert_same_bits(poisoned.last, two_steps.last)
    (skip,) = events(tmp_path, "skip")
    assert (skip["step"], skip["phase"], skip["stack"], skip["layer"]) == (3, phase, "decoder", layer)
    assert poisoned.column("grad_norm")[2] is None
    assert Checkpoint(tmp_path / "checkpoints/step-00000003").manifest.updates == 2


def _drift_a_norm(job):
    if job.world.rank == 3:
        job.engine.stage.blocks()["decoder", 3].attn.rule.norm.bias.data[5] += 1e-6


def _drift_the_tied_head(job):
    if job.world.rank == 2:
        job.engine.stage.head.weight.data[7, 7] += 1e-6


@pytest.mark.parametrize(
    ("drift", "message"),
    [
        (
            _drift_a_norm,
            r"decoder.layers.3.attn_norm.bias have drifted apart: rank\(s\) 2 against rank\(s\) 3",
        ),
        (_drift_the_tied_head, r"embed.tokens.weight have drifted apart: rank\(s\) 0 against rank\(s\) 2"),
    ],
)
def test_a_planted_drift_is_named_and_not_saved(tmp_path, drift, message):
    with pytest.raises(RunError, match=message):
        train(tmp_path, SPLIT, {"train.steps": 1}, before=drift)
    assert not list(tmp_path.glob("checkpoints/step-*"))


def test_text_with_nothing_to_learn_but_frequencies_gets_the_plateau_warning(tmp_path):
    (tmp_path / "noise").write_text("".join(random.Random(0).choices("abcdefgh", k=100_000)))
    settings = {
        "model.layers": 1,
        "data.train": tmp_path / "noise",
        "train.steps": 150,
        "train.micro_batch": 12,
    }
    run = train(tmp_path / "run", settings, {"optimizer.lr": 1e-2})
    (plateau,) = events(run.folder, "plateau")
    assert plateau["unigram_entropy"] == pytest.approx(math.log(8), abs=0.01)
    assert "WARNING: the loss is stuck" in run.output
