"""The bugs that recur in other frameworks' context parallelism. Each check fails once its bug is planted."""

import json
from dataclasses import replace

import pytest
import torch

from megadeep.engine import stage_passes
from megadeep.errors import RunError
from megadeep.model.stage import Stage
from megadeep.ops.rotary import Rotation
from megadeep.optim.replicas import ReplicaGroups
from megadeep.parallel.context.group import ContextGroup
from megadeep.parallel.context.keys import AllKeys
from tests.engine.comparison import assert_same_run
from tests.experts.test_planted_bugs import _wrap
from tests.long_context.support import GROUPED, ROPE, SHORT, assert_first_step_is_the_equations, split
from tests.runs import assert_same_bits, train

pytestmark = pytest.mark.slow
MODEL = ROPE | GROUPED | {"model.layers": 1}


def gradients_are_averaged_over_the_context_ranks(trainer):
    _wrap(
        ReplicaGroups, "even_out", lambda original, groups, grad, kind: original(groups, grad.div_(3), kind)
    )


def rotary_positions_restart_on_each_rank(trainer):
    _wrap(Rotation, "at", lambda original, places, *rest: original(torch.arange(len(places)), *rest))


def the_tokens_that_do_not_divide_are_dropped(trainer):
    def held_targets(original, stage, targets):
        kept = torch.arange(targets.numel()) < targets.numel() // 6 * 6
        return original(stage, targets.flatten().where(kept, -1))

    _wrap(Stage, "held_targets", held_targets)


def padding_is_trained_on(trainer):
    _wrap(ContextGroup, "held", lambda original, group, values, fill=0: original(group, values))


def keys_are_gathered_along_the_data_axis(trainer):
    data = trainer.engine.mesh.group("data")

    def fetch(original, keys, held):
        return original(AllKeys(replace(keys.group, process_group=data)), held)

    _wrap(AllKeys, "fetch", fetch)


# Two data ranks, so that a gather along their axis has the right shape; one head, so that there is a gather.
ON_TWO_AXES = split(2, data=2) | {"model.heads": 1, "model.kv_heads": 1}


@pytest.mark.parametrize("layout", [split(3), ON_TWO_AXES])
def test_a_step_with_everything_that_has_gone_wrong_elsewhere_is_right(tmp_path, layout):
    assert_first_step_is_the_equations(tmp_path, MODEL, layout)


@pytest.mark.parametrize(
    ("bug", "layout", "symptom"),
    [
        (gradients_are_averaged_over_the_context_ranks, split(3), r"\.weight"),
        (rotary_positions_restart_on_each_rank, split(3), r"loss|\.weight"),
        (the_tokens_that_do_not_divide_are_dropped, split(3), "tokens"),
        (padding_is_trained_on, split(3), "tokens"),
        (keys_are_gathered_along_the_data_axis, ON_TWO_AXES, "loss"),
    ],
)
def test_that_check_finds_a_planted_bug(tmp_path, bug, layout, symptom):
    with pytest.raises(AssertionError, match=symptom):
        assert_first_step_is_the_equations(tmp_path, MODEL, layout, before=bug)


def each_rank_takes_the_mean_of_its_own_tokens(trainer):
    def add_losses(original, totals, stage, losses, targets):
        count = (targets >= 0).sum()
        original(totals, stage, losses.sum() / count * count, targets)

    _wrap(stage_passes, "add_losses", add_losses)


def _assert_unlabelled_ranks_are_ordinary(folder, **arguments):
    """Each row is one example. The first rank has only its prompt, and the last only padding."""
    records = ({"prompt": f"{n:024}", "completion": str(n * n)} for n in range(64))
    (folder / "a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    settings = SHORT | MODEL | {"data.train": folder / "a.jsonl", "data.seq_len": 47, "train.micro_batch": 1}
    settings |= {"train.steps": 2, "train.global_batch": 4, "data.valid": 0.1}
    run = train(folder / "split", settings, split(3), **arguments)
    assert run.gradients, "every step was skipped"
    assert_same_run(run, train(folder / "one", settings))


def test_a_rank_without_labels_is_ordinary(tmp_path):
    _assert_unlabelled_ranks_are_ordinary(tmp_path)


def test_that_check_finds_a_mean_over_no_tokens(tmp_path):
    with pytest.raises((AssertionError, RunError), match=r"skipped|not finite"):
        _assert_unlabelled_ranks_are_ordinary(tmp_path, before=each_rank_takes_the_mean_of_its_own_tokens)


def test_the_state_survives_a_resume_on_other_context_ranks(tmp_path):
    first = train(tmp_path, SHORT, MODEL, split(2, data=2), {"train.stop_after": 2})
    assert_same_bits(train(tmp_path, SHORT, MODEL, split(3)).first, first.last)
