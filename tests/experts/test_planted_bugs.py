"""The bugs that recur in other frameworks' mixtures. Each check passes, and fails once its bug is planted.

The eighth, experts that a conversion misorders, is in test_formats.py.
"""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from megadeep.model import stage
from megadeep.model.context import Context
from megadeep.model.experts import mixture, passes
from megadeep.model.own.losses import AddedLosses
from megadeep.optim.replicas import ReplicaGroups
from megadeep.optim.sharded import ShardedOptimizer
from tests.engine.comparison import assert_same_run
from tests.engine.test_families import PAIRS
from tests.experts.support import SHORT, assert_first_step_is_the_equations, biases, experts, split
from tests.runs import assert_same_bits, train

pytestmark = pytest.mark.slow

# Padded rows, a bias and an added loss, and more experts than some micro-batches choose.
EVERYTHING = (
    PAIRS
    | SHORT
    | {"model.encoder_layers": 1, "model.layers": 1, "train.micro_batch": 1}
    | experts(count=32, ffn_hidden=8, z_loss=0.01)
    | split(2, tensor=2, recompute="full")
)


def _wrap(owner, name, wrapper):
    """Replaces a function for the rest of this rank's life. `wrapper` gets the original first."""
    original = getattr(owner, name)
    mock.patch.object(owner, name, lambda *arguments: wrapper(original, *arguments)).start()


def expert_gradients_are_averaged(trainer):
    def even_out(original, replicas, gradient, group):
        original(replicas, gradient.div_(2 if group.routed else 1), group)

    _wrap(ReplicaGroups, "even_out", even_out)


def the_norm_misses_experts(trainer):
    def add_squared_norm(original, optimizer, total):
        is_first = trainer.engine.mesh.index("expert") == 0
        seen = [held for held in optimizer.memory if is_first or not held.buffer.parameter_group.routed]
        with mock.patch.object(optimizer, "memory", seen):
            original(optimizer, total)

    _wrap(ShardedOptimizer, "add_squared_norm", add_squared_norm)


def each_tensor_rank_adds_the_whole_loss(trainer):
    _wrap(AddedLosses, "attach", lambda original, *call: original(*call[:4], 1, call[5]))


def the_routers_sum_is_missing(trainer):
    def backward(original, of_logits, tokens, router, runtime):
        return original(of_logits, tokens, router, replace(runtime, group=replace(runtime.group, size=1)))

    _wrap(passes, "_router_backward", backward)


def an_idle_experts_gradient_is_uninitialised(trainer):
    def add_gradients(original, stacked, grad, x, groups):
        original(stacked, grad, x, groups)
        stacked.of_weight[torch.tensor(groups.bounds).diff() == 0] += 1e-3

    _wrap(passes, "_add_gradients", add_gradients)


def recomputation_counts_twice(trainer):
    _wrap(Context, "repeated", lambda original, context: original(context)._replace(is_repeated=False))


def padding_counts(trainer):
    _wrap(stage, "unpadded", lambda original, *call: torch.ones_like(original(*call)))


def test_a_step_with_everything_that_has_gone_wrong_elsewhere_is_right(tmp_path):
    assert_first_step_is_the_equations(tmp_path, EVERYTHING)


@pytest.mark.parametrize(
    ("bug", "symptom"),
    [
        (expert_gradients_are_averaged, r"ffn\.experts\."),
        (the_norm_misses_experts, "grad_norm"),
        (each_tensor_rank_adds_the_whole_loss, r"\.(weight|bias)"),
        (the_routers_sum_is_missing, r"router\.weight"),
        (an_idle_experts_gradient_is_uninitialised, r"ffn\.experts\."),
        (recomputation_counts_twice, "loads"),
        (padding_counts, "loss"),
    ],
)
def test_that_check_finds_a_planted_bug(tmp_path, bug, symptom):
    with pytest.raises(AssertionError, match=symptom):
        assert_first_step_is_the_equations(tmp_path, EVERYTHING, before=bug)


def all_experts_tie(trainer):
    for owned in trainer.engine.optimizer_shards:
        for shard, values in owned.views("weight"):
            if shard.tensor.role == "router":
                values.zero_()
    trainer.engine.adopt_optimizer_shards(0)


def recomputation_breaks_ties_backwards(trainer):
    def forward(original, module, x, context):
        tilt = context.is_repeated * 1e-6 * torch.arange(len(module.balance))
        with mock.patch.object(module, "_operands", module._operands._replace(balance=module.balance + tilt)):
            return original(module, x, context)

    all_experts_tie(trainer)
    _wrap(mixture.Mixture, "forward", forward)


def test_recomputation_breaks_ties_as_the_first_pass_did(tmp_path):
    settings, recomputed = SHORT | experts() | {"train.steps": 2}, {"parallel.recompute": "full"}
    one = train(tmp_path / "one", settings, before=all_experts_tie)
    assert one.gradients["decoder.layers.0.ffn.experts.1.up.weight"].any()
    assert not one.gradients["decoder.layers.0.ffn.experts.2.up.weight"].any()
    assert_same_run(train(tmp_path / "right", settings, recomputed, split(2), before=all_experts_tie), one)
    wrong = train(tmp_path / "wrong", settings, recomputed, before=recomputation_breaks_ties_backwards)
    with pytest.raises(AssertionError, match=r"\.(weight|bias)"):
        assert_same_run(wrong, one)


def the_bias_is_not_loaded(trainer):
    for name, parameter in trainer.engine.stage.named_parameters():
        if name.endswith(".balance"):
            parameter.zero_()


def test_a_resume_keeps_every_stages_bias(tmp_path):
    def resumed(name, bug):
        train(tmp_path / name, SHORT, experts(), {"train.stop_after": 2})
        return biases(train(tmp_path / name, SHORT, experts(), split(1, pipeline=2), before=bug).last)

    want = biases(train(tmp_path / "one", SHORT, experts()).last)
    assert_same_bits(resumed("right", None), want)
    wrong = resumed("wrong", the_bias_is_not_loaded)
    assert not any(torch.equal(wrong[name], want[name]) for name in want)
