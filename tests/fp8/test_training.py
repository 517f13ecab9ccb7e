"""Training in FP8: the maths against its definition, the layout promise, and the other features beside it."""

import json

import pytest
import torch
import torch.nn.functional as F

from megadeep.errors import UserError
from megadeep.model.cuts import plan_stages
from megadeep.model.runtime import Runtime
from megadeep.model.spec import VocabularySpec
from megadeep.model.stage import Stage
from megadeep.ops.backends import backend_for
from megadeep.ops.fp8.handover import take
from megadeep.parallel.shard import slots_of
from megadeep.parallel.weight_copies import weight_copies
from megadeep.plan.summary import spec_of
from megadeep.probe.narrowing import resized, with_heads
from tests.commands import call
from tests.engine.test_families import PAIRS
from tests.engine.test_own_layers import OWN
from tests.fp8.cases import draw, reference
from tests.fp8.support import BRIEF, FP8, gradient_gap, loss_gap
from tests.runs import assert_same_bits, events, layout, small_config, train

SEQUENCE, ZERO_BUBBLE = {"parallel.sequence": True}, {"parallel.schedule": "zero-bubble"}
EXPERTS = {"model.experts": {"count": 4, "active": 2, "shared": 1, "every": 2}}


def rounded(x):
    return reference(x)[1]


@pytest.mark.parametrize("kernels", ["native", "torch"])
def test_a_feed_forward_rounds_the_operands_of_two_gemms_and_not_those_of_the_third(kernels):
    config = small_config("unused", FP8, {"model.layers": 1, "model.activation": "relu"})
    spec, backend = spec_of(config, VocabularySpec(259)), backend_for(torch.device("cpu"), kernels).with_fp8()
    stage = Stage(spec, plan_stages(spec, 1), Runtime(dtype=torch.bfloat16, backend=backend))
    ffn = stage.blocks()["decoder", 0]["ffn"].sublayer
    for seed, slot in enumerate(slots_of(ffn)):
        slot.bind(draw(backend, seed, slot.numel, spread=1.0), torch.zeros(slot.numel))
    weight_copies(slots_of(ffn)).refresh()
    x, grad = draw(backend, 9, 2, 24, 64, spread=1.0)
    out = ffn(x.requires_grad_(), None).value
    (of_x,) = torch.autograd.grad(out, x, grad)

    def stored(values):
        return values.bfloat16().double()

    up, down = ffn.up.weight, ffn.down.weight
    raised = stored(rounded(x) @ rounded(up).t() + ffn.up.bias.detach().double())
    of_raised = stored(rounded(grad) @ rounded(down.t()).t()) * (raised > 0)
    for found, want, tolerance in (
        (out, stored(rounded(F.relu(raised)) @ rounded(down).t()), 1e-3),
        (of_x, stored(rounded(of_raised) @ rounded(up.t()).t()), 1e-3),
        (down.main_grad, grad.double().t() @ F.relu(raised), 3e-3),  # PyTorch may round these to bf16.
        (up.main_grad, of_raised.t() @ x.detach().double(), 3e-3),
    ):
        assert (found - want).norm() <= tolerance * want.norm()


# Rounding is noise on each token's loss, so a batch of a few dozen tokens would not show three digits.
TWENTY_STEPS = FP8 | {
    "train.steps": 20,
    "data.seq_len": 64,
    "train.global_batch": 32,
    "train.micro_batch": 16,
}


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    return train(tmp_path_factory.mktemp("one"), TWENTY_STEPS)


@pytest.mark.slow
@pytest.mark.parametrize(
    "split",
    [
        layout(tensor=4),
        layout(tensor=2, pipeline=2) | SEQUENCE | ZERO_BUBBLE | {"train.micro_batch": 8},
        layout(data=2) | {"parallel.context": 2, "parallel.zero": 3, "parallel.recompute": "selective"},
    ],
    ids=["tensor", "sequence and pipeline", "data and context"],
)
def test_the_loss_differs_by_under_a_thousandth_between_layouts_over_20_steps(tmp_path, one_process, split):
    run = train(tmp_path, TWENTY_STEPS, split)
    print(f"the losses differ by up to {loss_gap(run, one_process):.1e}")
    assert loss_gap(run, one_process) < 1e-3


def _without_fused_casts(trainer):
    for module in trainer.engine.stage.modules():
        if hasattr(module, "settings"):
            module.backend = trainer.engine.stage.runtime.backend


@pytest.mark.slow
def test_where_a_tensor_is_cast_and_where_the_weights_lie_changes_no_bit(tmp_path):
    shared = BRIEF, {"train.freeze": ["*.layers.1.*", "*.layers.3.attn.k*"], "model.tie_embeddings": False}
    want = train(tmp_path / "fused", *shared)
    assert_same_bits(train(tmp_path / "apart", *shared, before=_without_fused_casts).last, want.last)
    for name, options in {
        "recomputed": {"parallel.recompute": 2, "parallel.zero": 3, "parallel.offload": True},
        "deferred": ZERO_BUBBLE,
    }.items():
        assert_same_bits(train(tmp_path / name, *shared, options).gradients, want.gradients)


def _refusing_kept_casts(trainer):
    def check(module, arguments, result):
        assert take(arguments[0]) is None, "a cast that no GEMM has read would be saved with its tensor"

    for block in trainer.engine.stage.blocks().values():
        for residual in block.values():
            residual.sublayer.register_forward_hook(check)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "split", "said"),
    [
        (EXPERTS, layout(data=2) | {"parallel.expert": 2}, "the experts stay in bf16"),
        ({"model.streams": 2, "model.residual": "deepnorm"}, layout(tensor=2), "emulated"),
        (PAIRS | {"model.residual": "deepnorm-skip"}, layout(pipeline=2), "emulated"),
        (
            {"model.ffn_class": OWN["model.ffn_class"]},
            {"run.kernels": "torch"},
            "your own layers stay in bf16",
        ),
    ],
    ids=["experts", "streams", "pairs", "own layers"],
)
def test_other_models_train_in_fp8_on_a_split_as_in_one_process(tmp_path, model, split, said):
    one = train(tmp_path / "one", BRIEF, model, before=_refusing_kept_casts)
    run = train(tmp_path / "split", BRIEF, model, split)
    in_bf16 = train(tmp_path / "bf16", BRIEF, model, {"train.precision": "bf16"})
    assert gradient_gap(run, one) < gradient_gap(one, in_bf16) < 0.1
    assert loss_gap(run, one) < 5e-3 and said in one.output


@pytest.mark.slow
def test_the_precision_may_change_at_a_resume_and_eval_and_generate_take_either(tmp_path, capsys):
    whole = train(tmp_path / "whole", BRIEF)
    train(tmp_path / "halves", BRIEF, {"train.stop_after": 1})
    assert_same_bits(train(tmp_path / "halves", BRIEF).last, whole.last)
    first = train(tmp_path / "changed", BRIEF, {"train.stop_after": 1, "train.precision": "bf16"})
    changed = train(tmp_path / "changed", BRIEF)
    assert_same_bits(changed.first, first.last)
    assert [start["precision"] for start in events(changed.folder, "start")] == ["bf16", "fp8"]
    assert 0 < loss_gap(changed, whole) < 0.02

    def report(*words):
        status, out, err = call(capsys, *words, "--json")
        assert not status, err
        return json.loads(out)

    as_trained, in_bf16 = (report("eval", whole.folder, *more) for more in ([], ["train.precision=bf16"]))
    assert (as_trained["precision"], in_bf16["precision"]) == ("fp8", "bf16")
    logged = json.loads((whole.folder / "metrics.jsonl").read_text().splitlines()[-1])["valid_loss"]
    assert as_trained["loss"] == pytest.approx(logged, abs=1e-6) != in_bf16["loss"]
    assert (
        report("generate", whole.folder, "--prompt=def ", "--max-new-tokens=3", "--precision=fp8")[
            "precision"
        ]
        == "fp8"
    )


def test_probe_narrows_a_model_only_to_widths_that_fp8_takes():
    config = small_config("unused", FP8, {"model.ffn_hidden": 176})
    narrow = resized(config, with_heads(config.model, 2, 16))
    assert (narrow.train.precision, narrow.model.hidden, narrow.model.ffn_width) == ("fp8", 32, 96)
    with pytest.raises(UserError, match="hidden=24 must be a multiple of 16"):
        resized(config, with_heads(config.model, 3, 8))


@pytest.mark.slow
def test_a_phase_may_change_the_precision(tmp_path):
    back = {"phases": [{"after_step": 1, "set": {"train.precision": "bf16"}}]}
    phased = train(tmp_path / "phased", BRIEF, back)
    train(tmp_path / "resumed", BRIEF, {"train.stop_after": 1})
    assert_same_bits(train(tmp_path / "resumed", BRIEF, {"train.precision": "bf16"}).last, phased.last)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.hidden": 72}, "model.hidden=72 must be a multiple of 16"),
        ({"model.ffn_hidden": 48} | layout(tensor=2), "ffn_hidden is 48, .* of 16 × parallel.tensor=2"),
        ({"model.hidden": 32} | layout(tensor=4), "the heads' width is 32, .* of 16 × parallel.tensor=4"),
        ({"train.compile": True}, "does not run under train.compile"),
        (OWN, "it would change nothing"),
    ],
)
def test_what_cannot_run_in_fp8_is_refused_before_any_work(settings, message):
    with pytest.raises(UserError, match=message):
        small_config("unused", FP8, settings)
