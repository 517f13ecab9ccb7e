"""What else a run does, while its weights are divided and its state is on the host."""

import math

import pytest
import torch

from megadeep import Callback
from megadeep.errors import RunError
from megadeep.model.spec import VocabularySpec
from megadeep.plan.memory import rank_memory
from megadeep.plan.summary import setting_of, spec_of
from megadeep.train import memory_check
from tests.gpu.support import BF16, GPU, standin_only
from tests.ranks import on_ranks
from tests.runs import assert_same_bits, build_phase, events, layout, small_config, train
from tests.zero.test_training import BRIEF, FROZEN, MUON, zero

pytestmark = pytest.mark.slow

OWN_ATTENTION = {"model.attention_class": "tests.model.own_classes:GatedAttention"}


class Reader(Callback):
    """Keeps the parameters from the start, as a user's callback may, and scores between its readings."""

    def on_start(self, trainer):
        self.matrices = [
            each for name, each in trainer.model.named_parameters() if name.endswith("up.weight")
        ]

        self.copies = [each.clone() for each in trainer.model.parameters()]  # They keep autograd's nodes.
        layer = trainer.engine.stage.blocks()["decoder", 1]
        layer.register_forward_hook(lambda *_: trainer.model and None)

    def on_step(self, trainer, metrics):
        metrics["score"] = float(trainer.score([[5, 9, 2], [7, 1], [3, 3, 3, 4]])[2].sum())
        own = sum(float(each.detach().double().square().sum()) for each in self.matrices)
        metrics["squares"] = sum(trainer.world.all_gather(own))


@standin_only
def test_a_callback_reads_the_part_of_each_matrix_that_its_rank_owns(tmp_path):
    one = train(tmp_path / "one", BRIEF, OWN_ATTENTION, callbacks=[Reader()])
    split = train(
        tmp_path / "split", BRIEF, OWN_ATTENTION, GPU, layout(data=2), zero(3), callbacks=[Reader()]
    )
    for key in ("loss", "score", "squares"):
        assert split.column(key) == pytest.approx(one.column(key), rel=1e-5)


class Mishaps(Callback):
    """Step 2 has a gradient that is not finite, and after step 5 the run goes back to step 3."""

    def on_start(self, trainer):
        self.has_gone_back = False

    def before_step(self, trainer):
        def spoil(module, inputs, output):
            if output.exact.requires_grad:
                output.exact.register_hook(lambda gradient: gradient * math.nan)

        spoils = trainer.step == 1
        self.hook = (
            trainer.engine.stage.blocks()["decoder", 2].register_forward_hook(spoil) if spoils else None
        )

    def on_step(self, trainer, metrics):
        if self.hook:
            self.hook.remove()
            assert trainer.result.fault.layer == 2
        if trainer.step == 5 and not self.has_gone_back:
            self.has_gone_back = True
            trainer.roll_back(3)


@standin_only
def test_offload_changes_no_bit_through_a_skipped_step_a_rollback_and_a_new_phase(tmp_path):
    settings = BRIEF, MUON, BF16, GPU, layout(data=2), {"train.steps": 7, "checkpoint.every": 3}
    phases = {"phases": [{"after_step": 6, "set": {"parallel.zero": 2}}]}
    want = train(tmp_path / "on device", *settings, zero(3), phases, callbacks=[Mishaps()])
    found = train(tmp_path / "offloaded", *settings, zero(3, offload=True), phases, callbacks=[Mishaps()])
    assert events(found.folder, "rollback") and "1 of them changed no weight" in found.output
    assert_same_bits(found.last, want.last)


def _audit_after_a_flipped_weight(world, config):
    engine = build_phase(world, config).engine
    engine.audit(world)
    if world.rank == 1:
        next(held for held in engine.optimizer.memory if held.buffer.key.bucket == 3).own_weights[0] += 1
    with pytest.raises(
        RunError, match=r"the copies of decoder\.layers\.3\..* rank\(s\) 1 against rank\(s\) 3"
    ):
        engine.audit(world)


def test_the_audit_compares_the_copies_of_a_range(tmp_path):
    config = small_config(tmp_path, BRIEF, layout(data=4), zero(3, ranks=2), {"train.micro_batch": 3})
    on_ranks(4, _audit_after_a_flipped_weight, config)


def _held(world, config):
    return build_phase(world, config).engine.optimizer.held_bytes()


@standin_only
@pytest.mark.parametrize(
    "settings",
    [
        zero(2) | {"model.experts": {"count": 4, "active": 2, "shared": 1}},
        zero(3) | BF16 | MUON | FROZEN,
        zero(2, True) | BF16 | FROZEN,
        zero(3, True) | MUON,
    ],
)
def test_plan_counts_the_state_that_a_rank_holds(tmp_path, settings):
    sizes = {"model.hidden": 128, "model.layers": 6, "model.vocab_size": 320}  # which needs no padding
    config = small_config(tmp_path, GPU, layout(data=2), sizes, settings)
    spec = spec_of(config, VocabularySpec(320))
    planned = rank_memory(setting_of(config, spec, config.layout(), True), 0)
    on_device, on_host = on_ranks(2, _held, config, device="cuda")[0]
    assert planned.state == pytest.approx(on_device, rel=0.02)
    assert not config.parallel.offload or planned.offloaded == pytest.approx(on_host, rel=0.02)


def _check_with_a_small_host(world, config):
    memory_check.available_bytes = lambda: 1000
    spec = spec_of(config, VocabularySpec(259))
    with pytest.raises(
        Exception, match=r"parallel\.offload keeps in host memory cannot fit: the host .* needs"
    ):
        memory_check.check_memory(config, spec, config.layout(), torch.device("cuda", 0), world, print)


@standin_only
def test_state_that_the_host_cannot_hold_is_refused_before_it_is_allocated(tmp_path):
    on_ranks(1, _check_with_a_small_host, small_config(tmp_path, GPU, zero(1, offload=True)), device="cuda")
