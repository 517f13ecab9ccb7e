"""Muon against torch's own, and on every layout against one process."""

import functools

import pytest
import torch
from safetensors.torch import load_file

from megadeep.checkpoint.reader import Checkpoint
from megadeep.data import open_data
from megadeep.errors import UserError
from megadeep.export.tensors import export_safetensors
from megadeep.optim.muon import orthogonalise_
from tests.engine.comparison import assert_same_run
from tests.engine.test_updates import loss_of
from tests.model.reference import Reference
from tests.runs import FEW_PASSES, assert_same_bits, layout, lines, multipliers_by_name, small_config, train

# Grouped keys and 50 hidden units, so that matrices are wide, tall and square, and split unevenly.
MUON = {
    "optimizer.name": "muon",
    "optimizer.weight_decay": 0.5,
    "model.layers": 5,
    "model.kv_heads": 2,
    "model.ffn_hidden": 51,
    "model.activation": "swiglu",
    "train.steps": 4,
}
LAYOUTS = {
    "tensor 2": layout(tensor=2) | FEW_PASSES,
    "pipeline 3": layout(pipeline=3),
    "data 3": layout(data=3),
    "2x2x2": layout(2, 2, 2) | {"train.micro_batch": 3},
}
needs_torch_muon = pytest.mark.skipif(
    not hasattr(torch.optim, "Muon"), reason="this version of torch has no Muon"
)


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    return functools.cache(
        lambda precision="fp32": train(tmp_path_factory.mktemp("one"), MUON, {"train.precision": precision})
    )


def assert_same_updates(found, expected, first, tolerance):
    """Of the matrices, whose updates the losses of a few steps hardly show."""
    names = [name.removesuffix(".momentum") for name in first if name.endswith(".momentum")]
    assert len(names) == 7 * MUON["model.layers"]
    for name in names:
        assert (found[name] - expected[name]).norm() <= tolerance * (expected[name] - first[name]).norm(), (
            name
        )


@pytest.mark.parametrize("shape", [(24, 24), (16, 40), (40, 16)])
@pytest.mark.parametrize("size", [1.0, 1e-12])
def test_the_singular_values_follow_the_quintic_and_the_vectors_stay(shape, size):
    matrices = size * torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
    u, values, vh = torch.linalg.svd(matrices.double(), full_matrices=False)
    values /= values.norm(dim=1, keepdim=True)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    orthogonalise_(matrices)
    torch.testing.assert_close(matrices.double(), u @ values.diag_embed() @ vh, atol=2e-5, rtol=0)


def test_a_zero_gradient_makes_no_update():
    matrices = torch.zeros(2, 4, 8)
    orthogonalise_(matrices)
    assert not matrices.any()


@needs_torch_muon
@pytest.mark.slow
def test_steps_match_torchs_muon_beside_its_adamw(tmp_path, monkeypatch):
    settings = MUON | {"model.dropout": 0.0}
    run, config = train(tmp_path, settings), small_config(tmp_path, settings)
    data, scaling = open_data(config.data, config.run.seed, None), multipliers_by_name(config)
    reference = Reference(config.model, {name: run.first[name] for name in run.gradients})
    groups = {"muon": [], "adamw": []}
    for name, weight in reference.weights.items():
        lr, eps, decay = scaling[name]
        group = {"params": [weight], "factor": lr, "weight_decay": 0.5 * decay * (weight.dim() == 2)}
        if ".layers." in name and weight.dim() == 2:
            groups["muon"].append(group)
        else:
            groups["adamw"].append(group | {"eps": 1e-8 * eps})
    assert len({group["factor"] for group in groups["muon"]}) > 1
    optimizers = [
        torch.optim.Muon(
            groups["muon"], momentum=0.95, nesterov=True, eps=1e-15, adjust_lr_fn="match_rms_adamw"
        ),
        torch.optim.AdamW(groups["adamw"], betas=(0.9, 0.98)),
    ]
    monkeypatch.setattr(
        torch.Tensor, "bfloat16", torch.Tensor.clone
    )  # It would round, whatever the model's dtype.
    for step, logged in enumerate(lines(tmp_path / "metrics.jsonl")):
        loss = loss_of(reference, data.train.batch(range(12 * step, 12 * step + 12)))
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(reference.weights.values(), 0.25)
        assert (logged["loss"], logged["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-5)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = logged["lr"] * group["factor"]
            optimizer.step()
            optimizer.zero_grad()
    assert_same_updates(run.last, reference.weights, run.first, 1e-3)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name == "data 3" else pytest.mark.slow) for name in LAYOUTS]
)
def test_a_split_run_matches_one_process(tmp_path, single, name):
    split = train(tmp_path, MUON, LAYOUTS[name])
    assert_same_run(split, single())
    assert_same_updates(split.last, single().last, split.first, 1e-3)


@pytest.mark.slow
def test_stand_in_gpus_match_one_process_in_bf16(tmp_path, single):
    split = train(tmp_path, MUON, LAYOUTS["2x2x2"], {"run.device": "cuda", "train.precision": "bf16"})
    assert_same_run(split, single("bf16"), "bf16")


@pytest.mark.slow
def test_a_resume_keeps_the_bits_and_a_new_layout_the_maths(tmp_path, single):
    for name, then in (("same", {}), ("other", layout(tensor=2, data=2) | {"train.micro_batch": 3})):
        train(tmp_path / name, MUON, LAYOUTS["data 3"] if then else {}, {"train.stop_after": 2})
        resumed = train(tmp_path / name, MUON, then)
        assert_same_updates(resumed.last, single().last, single().first, 1e-3)
        if not then:
            assert_same_bits(resumed.last, single().last)


def test_an_export_holds_each_tensors_own_optimizer_state(tmp_path, single):
    export_safetensors(Checkpoint(next(single().folder.glob("checkpoints/step-*"))), tmp_path / "out", True)
    files = [load_file(tmp_path / "out" / f"{stem}.safetensors") for stem in ("model", "optimizer")]
    assert_same_bits(files[0] | files[1], single().last)
    assert {"decoder.layers.0.attn.q.weight.momentum", "embed.tokens.weight.exp_avg_sq"} <= files[1].keys()


@pytest.mark.slow
def test_another_optimizer_can_take_the_weights_but_not_the_state(tmp_path, single):
    adamw, source = MUON | {"optimizer.name": "adamw", "train.steps": 5}, single().folder
    with pytest.raises(UserError, match=r"optimizer\.name cannot change: .* the state of muon, not of adamw"):
        train(tmp_path / "branch", adamw, {"train.branch_from": source})
    first = train(tmp_path / "new", adamw, {"train.init_from": source}).first
    assert all(torch.equal(first[name], single().last[name]) for name in single().gradients)
