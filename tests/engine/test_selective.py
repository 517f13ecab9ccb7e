"""Selective recomputation keeps the maths, and keeps only the bytes that `plan` counts."""

import pytest
import torch

from megadeep.plan.summary import setting_of
from tests.engine.comparison import assert_same_gradients, assert_same_run
from tests.engine.test_costs import saved_bytes
from tests.experts.support import MODERN, MUON, experts
from tests.gpu.support import BF16, GPU, standin_only
from tests.ranks import on_ranks
from tests.runs import assert_same_bits, build_phase, events, layout, small_config, train

SELECTIVE = {"parallel.recompute": "selective"}
ROPE = {"model.positions": "rope", "model.kv_heads": 2}
SKIP = {"model.residual": "deepnorm-skip"}
OWN_FFN = {"model.ffn_class": "tests.model.own_classes:Plain"}
# Layers 0 and 4 run a GEMM again.
SHORT = {"model.layers": 5, "train.steps": 4, "train.global_batch": 4, "data.valid_samples": 4}
ONE_PASS = {"model.hidden": 64, "train.global_batch": 2}
KINDS = {
    "published": {},
    "modern": MODERN | ROPE,
    "skip": SKIP,
    "pre-ln": {"model.residual": "pre-ln"},
    "keel": {"model.residual": "keel"},
    "experts": experts(shared=1, every=2),
    "modern experts": MODERN | experts(),
    "streams": {"model.streams": 2},
    "frozen": {"train.freeze": ["*.ffn.up.weight", "*.attn.[qkv].weight"]},
    "partly frozen": {"model.activation": "swiglu", "train.freeze": ["*.ffn.gate.*", "*.attn.k.*"]},
    "plain PyTorch": {"run.kernels": "torch"},
}
UNCOUNTED = {
    "pairs": {
        "model.arch": "encoder-decoder",
        "model.encoder_layers": 2,
        "data.train": "builtin:python-docs-pairs",
    },
    "own layer": MODERN | OWN_FFN,
    "own rule": {"model.residual": "tests.model.own_rules:DeepNorm"},
}


def first_steps(world, folder, all_settings):
    """For each, the loss and the gradients without and with it. Each norm has a weight of zero."""
    found = []
    for settings in all_settings:
        found.append([])
        for recompute in ({}, SELECTIVE):
            job = build_phase(world, small_config(folder, SHORT, ONE_PASS, settings, recompute))
            generator, parameters = (
                torch.Generator().manual_seed(0),
                dict(job.engine.stage.named_parameters()),
            )
            with torch.no_grad():
                for name in (name for name in parameters if "norm." in name):
                    parameters[name].add_(0.3 * torch.randn(parameters[name].shape, generator=generator))[
                        3
                    ] = 0
            ((inputs, targets),) = job.batches.for_step(1, 0)
            loss = job.engine.stage.head.cross_entropy(
                job.engine.stage(inputs), targets.flatten(), 0.0, 0.0
            ).sum()
            loss.backward()
            gradients = {name: each.main_grad for name, each in parameters.items() if each.requires_grad}
            found[-1].append((loss.item(), {name: each.numpy().copy() for name, each in gradients.items()}))
    return found


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 2e-2)])
def test_the_loss_has_the_same_bits_and_each_gradient_differs_only_by_rounding(
    tmp_path, precision, tolerance
):
    kinds = KINDS | UNCOUNTED
    (found,) = on_ranks(
        1, first_steps, tmp_path, [each | {"train.precision": precision} for each in kinds.values()]
    )
    for name, ((loss, plain), (same_loss, selective)) in zip(kinds, found, strict=True):
        plain, selective = (
            {key: torch.from_numpy(x) for key, x in each.items()} for each in (plain, selective)
        )
        assert same_loss == loss, name
        assert_same_gradients(selective, plain, tolerance)
        # These recompute from the very values that the forward pass read.
        if name in ("skip", "pre-ln", "keel", "streams", "plain PyTorch", "own rule"):
            assert_same_bits(selective, plain)


def gradient_norm_with_a_hook(world, folder, settings):
    job = build_phase(world, small_config(folder, SHORT, ONE_PASS, settings))
    first, *_, last = (block.ffn.sublayer.up for block in job.engine.stage.blocks().values())
    first.register_forward_hook(lambda module, inputs, output: output.mul_(3))
    last.register_forward_hook(lambda module, inputs, output: 3 * output)
    first.register_forward_pre_hook(lambda module, inputs: 2 * inputs[0])
    return job.engine.step(job.batches.for_step(1, 0), 1e-3).grad_norm


def test_what_a_hook_has_changed_is_kept(tmp_path):
    plain, selective = (on_ranks(1, gradient_norm_with_a_hook, tmp_path, each)[0] for each in ({}, SELECTIVE))
    assert selective == pytest.approx(plain, rel=1e-5)


def held_and_counted(world, folder, all_settings):
    """For each, the bytes that layers 4 to 7 hand to autograd, and those that their descriptions count."""
    held, counted = [], []
    for settings in all_settings:
        sizes = []
        for layers in (4, 8):
            config = small_config(folder, ONE_PASS, SELECTIVE, settings, {"model.layers": layers})
            job = build_phase(world, config)
            ((inputs, _),) = job.batches.for_step(1, 0)
            stage, on_gpu = job.engine.stage, config.run.device == "cuda"
            saved = saved_bytes(
                lambda stage=stage, inputs=inputs: stage(inputs.to(stage.runtime.backend.device))
            )
            setting = setting_of(config, job.engine.spec, config.layout(), on_gpu)
            runs = setting.shares[0].contents[0].runs
            sizes.append(
                (saved["bytes"], sum(n * each.spec.saved(each.under(setting.load)) for each, n, _ in runs))
            )
        held.append(sizes[1][0] - sizes[0][0])
        counted.append(sizes[1][1] - sizes[0][1])
    return held, counted


@pytest.mark.slow
def test_plan_counts_the_bytes_that_autograd_holds(tmp_path):
    """Dropout's keys are left out of the count."""
    cases = [each | BF16 | {"model.dropout": 0.0} for each in KINDS.values()]
    cases += [each | {"model.dropout": 0.0} for each in ({}, MODERN, SKIP)]
    ((held, counted),) = on_ranks(1, held_and_counted, tmp_path, cases)
    assert held == pytest.approx(counted, rel=0.01)


@pytest.mark.slow
@standin_only
def test_plan_counts_the_bytes_that_gpus_with_sequence_parallelism_hold(tmp_path):
    """It leaves out attention's statistics."""
    split = GPU | BF16 | layout(tensor=2) | {"parallel.sequence": True, "model.dropout": 0.0}
    (held, counted), _ = on_ranks(
        2, held_and_counted, tmp_path, [split, split | MODERN | ROPE], device="cuda"
    )
    assert held == pytest.approx(counted, rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "split"),
    [
        pytest.param(
            MODERN | ROPE | MUON,
            layout(2, 2)
            | {"parallel.sequence": True, "parallel.schedule": "dualpipev", "train.micro_batch": 1},
            id="sequence, dualpipev",
        ),
        pytest.param(
            experts(every=2),
            layout(data=2) | {"parallel.expert": 2, "parallel.context": 2, "parallel.zero": 3},
            id="experts, context, ZeRO-3",
        ),
        pytest.param(
            BF16,
            GPU | layout(pipeline=2) | {"parallel.schedule": "zero-bubble", "train.cuda_graphs": True},
            id="GPUs, graphs",
            marks=standin_only,
        ),
    ],
)
def test_a_split_run_that_takes_it_up_and_drops_it_matches_one_process(tmp_path, settings, split):
    single = train(tmp_path / "one", SHORT, settings)
    begun = train(tmp_path / "split", SHORT, settings, split, SELECTIVE, {"train.stop_after": 3})
    resumed = train(tmp_path / "split", SHORT, settings)
    assert_same_bits(resumed.first, begun.last)
    assert_same_run(begun, single, settings.get("train.precision", "fp32"))
    assert "recompute: selective, by which the layers keep" in begun.output
    assert [each["used"] for each in events(begun.folder, "cuda_graphs")] == [True] * (
        "train.cuda_graphs" in split
    )
    assert "changed parallel.recompute" in resumed.output


def test_where_it_finds_nothing_it_says_so(tmp_path):
    settings = OWN_FFN | {"model.residual": "pre-ln", "model.layers": 1, "train.steps": 1}
    assert "selective recomputes nothing here: it needs" in train(tmp_path, SHORT, SELECTIVE, settings).output
