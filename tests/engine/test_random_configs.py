"""Whole configs drawn from a seed, on two layouts across a resume, against one process.

A new feature joins the draw with a row of `FEATURES`, or of `draw_layout` if it is a way to split the work.
"""

import random
import shutil

import pytest
import torch

from megadeep.errors import UserError
from megadeep.model.own.trial import try_own_classes
from megadeep.rules import RULES
from tests.engine.comparison import assert_same_gradients
from tests.runs import assert_same_bits, layout, lines, small_config, train

LAYERS, OWN_RULES = "tests.model.own_classes:", "tests.model.own_rules:"
BASE = {"model.layers": 4, "train.steps": 4, "train.global_batch": 8, "data.valid_samples": 4}
PAIRS = {"model.encoder_layers": 2, "data.train": "builtin:python-docs-pairs", "data.seq_len": 24}


def either(key, *values):
    return [{key: value} for value in values]


def maybe(*choices):
    """Half of the draws leave it at its default."""
    return [*choices, *[{}] * len(choices)]


def phase(after_step, settings):
    return {"phases": [{"after_step": after_step, "set": settings}]}


FEATURES = [
    [{}, {}, {"model.arch": "encoder"}, {"model.arch": "encoder-decoder"} | PAIRS],
    either("model.residual", *RULES, LAYERS + "Gated", OWN_RULES + "Streams", OWN_RULES + "PreNorm"),
    either("optimizer.name", "adamw", "muon", LAYERS + "Lion", "tests.engine.own_optimizers:Muon"),
    maybe({"model.positions": "rope"}),
    maybe({"model.activation": "swiglu", "model.ffn_hidden": 45}, {"model.activation": "relu"}),
    maybe({"model.norm": "rmsnorm"}),
    maybe({"model.bias": False}),
    maybe({"model.qk_norm": True}, {"model.kv_heads": 2}),
    maybe({"model.tie_embeddings": False}),
    maybe({"model.embed_norm": True}),
    maybe({"model.beta_placement": "output"}, {"model.init_std": 0.05}),
    maybe({"model.attend_across_documents": False}),
    maybe(
        {"model.attention_class": LAYERS + "GatedAttention"},
        {"model.ffn_class": LAYERS + "Experts"},
        {"model.ffn_class": LAYERS + "Sparse", "model.options.sparsity": 0.5},
    ),
    maybe(
        {
            "train.loss_class": LAYERS + "TokenWeighted",
            "model.options.ids": [32, 101],
            "model.options.weight": 3,
        },
        {"train.label_smoothing": 0.1, "train.z_loss": 0.01},
    ),
    maybe({"optimizer.schedule": f"{__name__}:steps_down"}, {"optimizer.schedule": "wsd"}),
    maybe({"optimizer.base_hidden": 16}),
    maybe({"optimizer.groups": [{"match": "*.layers.1.*", "lr_scale": 0.3, "weight_decay": 0.5}]}),
    maybe(*either("train.freeze", ["embed.*", "*.layers.0.*"], ["*.layers.[12].attn.[ko]*", "*.3.ffn*"])),
    maybe({"run.kernels": "torch"}),
    maybe(
        {"model.streams": 3, "model.residual": "deepnorm"}, {"model.streams": 2, "model.residual": "pre-ln"}
    )
    + [{}] * 4,
    maybe(
        {"model.experts": {"count": 4, "active": 2, "shared": 1, "every": 2}},
        {"model.experts": {"count": 6, "active": 1, "scores": "sigmoid", "balance": "sequence"}},
    ),
    maybe(
        phase(3, {"train.global_batch": 16}),
        phase(3, {"train.freeze": ["*.layers.2.*"]}),
        phase(2, {"model.dropout": 0.0, "optimizer.lr": 1e-3}),
    ),
    maybe({"model.window": 2, "model.full_attention_every": 3}, {"model.window": 7}),
]


def steps_down(step, steps):
    return 1.0 if step < steps // 2 else 0.3


def draw_layout(generator):
    pick = generator.choice
    tensor, pipeline, data = pick(
        [(2, 1, 1), (1, 2, 1), (1, 1, 2), (2, 2, 1), (2, 1, 2), (1, 2, 2), (1, 3, 1), (1, 1, 1)]
    )
    return layout(tensor, pipeline, data) | {
        "parallel.context": pick({1: [2, 3, 4], 2: [1, 1, 2]}.get(tensor * pipeline * data, [1])),
        "parallel.expert": pick([1, data, data]),
        "parallel.sequence": pick([True, False]),
        "parallel.schedule": pick(["1f1b", "interleaved", "zero-bubble", "dualpipev"]),
        "parallel.recompute": pick(["none", "selective", 2, "full"]),
        "parallel.overlap": pick([True, False]),
        "train.micro_batch": pick([1, 2, 4]),
        "run.device": pick(["cpu", "cpu", "cuda"]),
        "parallel.zero": pick([1, 2, 3]),
        "parallel.zero_ranks": pick([None, None, 2, 1]),
        "parallel.offload": pick([False, False, True]),
    }


def accepted(draw, *settings):
    """The first draw that makes a valid config."""
    for _ in range(1000):
        drawn = draw()
        try:
            config = small_config("unused", *settings, drawn)
            if config.layout().context > 1 and config.model.ffn_class:
                try_own_classes(config.model, config.data.seq_len, torch.device("cpu"), 2)
        except UserError:
            continue
        return drawn
    raise AssertionError(f"nothing goes with {settings}")


def draw_config(seed):
    generator = random.Random(seed)
    settings = BASE | accepted(
        lambda: {k: v for row in FEATURES for k, v in generator.choice(row).items()}, BASE
    )
    return settings, [accepted(lambda: draw_layout(generator), settings) for _ in range(2)]


def assert_same_steps(split, single, steps):
    """Both have begun from the same state."""
    assert_same_bits(split.first, single.first)
    assert_same_gradients(split.gradients, single.gradients, 1e-4)
    logs = (lines(run.folder / "metrics.jsonl")[steps] for run in (split, single))
    for found, want in zip(*logs, strict=True):
        keys = [key for key in want if "loss" in key or key in ("step", "lr", "grad_norm", "tokens")]
        assert {key: found[key] for key in keys} == pytest.approx({key: want[key] for key in keys}, rel=1e-4)
    assert split.last.keys() == single.last.keys()
    for name, want in single.last.items():
        if ".k.bias" not in name and ".k_norm.bias" not in name and "qkv.bias" not in name:
            # Adam and Lion take a full step on a gradient that is nothing but rounding, so a few may differ.
            change = (want - single.first.get(name, 0)).abs().max()
            different = (split.last[name] - want).abs() > 0.02 * change
            assert different.sum() <= bool(change) * (1 + want.numel() // 100), name


def record_only_the_first_phase(trainer):
    trainer.record = lambda loop: None


SEEDS = range(10, 50)


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_any_config_trains_alike_on_two_layouts_and_in_one_process(tmp_path, seed):
    settings, (first, second) = draw_config(seed)
    print(settings, first, second, sep="\n")
    half = {"train.stop_after": 2}
    split = train(tmp_path / "split", settings, first, half)
    assert_same_steps(split, train(tmp_path / "one", settings, half), slice(2))
    shutil.copytree(split.folder, tmp_path / "copy")
    resumed = train(split.folder, settings, second, before=record_only_the_first_phase)
    assert_same_bits({name: resumed.first[name] for name in split.parameters}, split.parameters)
    single = train(tmp_path / "copy", settings, before=record_only_the_first_phase)
    assert_same_steps(resumed, single, slice(2, 4))


def test_the_seeds_draw_every_feature():
    drawn = [draw_config(seed)[0] for seed in SEEDS]
    choices = [choice for row in FEATURES for choice in row]
    assert not [choice for choice in choices if not any(choice.items() <= each.items() for each in drawn)]
