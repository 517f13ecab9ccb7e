"""The engine's steps against a float64 model trained by a textbook AdamW."""

import pytest
import torch
import torch.nn.functional as F

from megadeep.data import open_data
from megadeep.train.inputs import checked_inputs
from tests.engine.comparison import assert_same_gradients
from tests.engine.test_families import ENCODER, PAIRS
from tests.model.reference import Reference
from tests.runs import FEW_PASSES, events, layout, lines, multipliers_by_name, small_config, train

SETTINGS = {"model.dropout": 0.0, "model.layers": 14, "train.steps": 5, "optimizer.weight_decay": 0.5}


def loss_of(reference, batch, **options):
    source = None if batch.source is None else torch.from_numpy(batch.source)
    logits = reference.logits(torch.from_numpy(batch.inputs), source)
    return F.cross_entropy(logits.mT, torch.from_numpy(batch.targets), **options)


@pytest.mark.slow
def test_steps_match_adamw_with_clipping_decay_and_each_tensors_multipliers(tmp_path):
    change = {"optimizer.eps": 1e-4, "optimizer.base_hidden": 16}  # An eps that is large enough to show.
    settings = SETTINGS | change | {"train.label_smoothing": 0.1}
    run, config = train(tmp_path, settings, layout(2, 2), FEW_PASSES), small_config(tmp_path, settings)
    data = open_data(config.data, config.run.seed, None)
    reference = Reference(config.model, {name: run.first[name] for name in run.gradients})
    scaling, groups = multipliers_by_name(config), []
    for name, weight in reference.weights.items():
        lr, eps, decay = scaling[name]
        decay *= 0.5 * (weight.dim() == 2)
        groups.append({"params": [weight], "factor": lr, "eps": 1e-4 * eps, "weight_decay": decay})
    assert all(len({group[key] for group in groups}) > 2 for key in ("factor", "eps", "weight_decay"))
    adam = torch.optim.AdamW(groups, betas=(0.9, 0.98))

    for step, logged in enumerate(lines(tmp_path / "metrics.jsonl")):
        adam.zero_grad()
        loss = loss_of(reference, data.train.batch(range(12 * step, 12 * step + 12)), label_smoothing=0.1)
        loss.backward()
        if step == 0:
            assert_same_gradients(run.gradients, {n: w.grad for n, w in reference.weights.items()}, 1e-4)
        norm = torch.nn.utils.clip_grad_norm_(reference.weights.values(), 0.25)
        assert (logged["loss"], logged["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-5)
        for group in adam.param_groups:
            group["lr"] = logged["lr"] * group["factor"]
        adam.step()

    for name, weight in reference.weights.items():
        if not name.endswith("k.bias"):  # Its gradient is rounding alone, which Adam scales up.
            assert (run.last[name] - weight).norm() <= 1e-2 * (weight - run.first[name]).norm(), name
    validation = loss_of(reference, data.valid.batch(range(len(data.valid))))
    assert logged["valid_loss"] == pytest.approx(validation.item(), rel=1e-5)
    logged_multipliers = events(tmp_path, "start")[0]["lr_multipliers"]
    assert logged_multipliers["decoder.attn.out.bias"] == scaling["decoder.layers.1.attn.out.bias"].lr


@pytest.mark.parametrize("family", [ENCODER, PAIRS], ids=["encoder", "pairs"])
@pytest.mark.slow
def test_the_loss_and_its_gradient_are_means_over_the_whole_batchs_counted_tokens(tmp_path, family):
    settings = family | {"model.dropout": 0.0, "train.steps": 1}
    run, config = train(tmp_path, settings, layout(pipeline=2, data=2)), small_config(tmp_path, settings)
    data = checked_inputs(config, None)[1]
    weights = {name: run.first[name] for name in run.gradients}
    reference, batch = Reference(config.model, weights, pad_id=257), data.train.batch(range(12))
    loss = loss_of(reference, batch)
    loss.backward()
    assert run.column("loss") == pytest.approx([loss.item()], rel=1e-5)
    assert run.column("tokens") == [(batch.targets >= 0).sum()]
    assert_same_gradients(run.gradients, {name: w.grad for name, w in reference.weights.items()}, 1e-4)
