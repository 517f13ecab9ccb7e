"""`megadeep.Optimizer`, and a user's schedule."""

import functools
import json

import pytest
import torch
from safetensors.torch import load_file

from megadeep import load_config
from megadeep.checkpoint.manifest import Progress
from megadeep.checkpoint.reader import Checkpoint
from megadeep.convert.average import average
from megadeep.convert.grow import Growth, grow
from megadeep.errors import UserError
from megadeep.export.tensors import export_safetensors
from megadeep.optim.lr_schedule import try_schedule
from megadeep.optim.trial import try_optimizer
from megadeep.train.history import settle
from megadeep.train.metrics import next_step
from tests.commands import call
from tests.engine import own_optimizers
from tests.engine.comparison import assert_same_run
from tests.engine.test_muon import MUON, assert_same_updates
from tests.gpu.support import BF16, GPU
from tests.ranks import on_ranks
from tests.runs import EXAMPLE_SPLITS, assert_same_bits, build_phase, layout, small_config, train

OWN = "tests.engine.own_optimizers"
BRIEF = {"model.layers": 4, "train.steps": 4, "train.micro_batch": 3, "optimizer.weight_decay": 0.5}
LION = BRIEF | {"optimizer.name": f"{OWN}:Lion", "optimizer.options": {"beta2": 0.8}, "optimizer.lr": 1e-3}
LION |= {"optimizer.schedule": f"{OWN}:steps_down"}
HALF = {"train.stop_after": 2}


@pytest.fixture(scope="module")
def lion(tmp_path_factory):
    return train(tmp_path_factory.mktemp("lion"), LION, {"checkpoint.every": 1, "checkpoint.keep": 5})


@pytest.fixture(scope="module")
def built_in(tmp_path_factory):
    return functools.cache(lambda name: train(tmp_path_factory.mktemp(name), MUON, {"optimizer.name": name}))


def checkpoint(run, step):
    return Checkpoint(run.folder / f"checkpoints/step-{step:08d}")


def test_lions_first_step_is_its_formula_at_the_rates_that_inspect_lists(lion, capsys):
    rates = json.loads(call(capsys, "inspect", lion.folder, "--rates", "--json")[1])["tensors"]
    after, clip = checkpoint(lion, 1), 0.25 / lion.column("grad_norm")[0]
    assert lion.column("lr") == pytest.approx([5e-4, 1e-3, 3e-4, 3e-4])
    assert {rate["name"] for rate in rates} == lion.gradients.keys()
    for rate in rates:
        name, lr = rate["name"], rate["lr"] / 2
        want = lion.first[name] * (1 - lr * rate["weight_decay"]) - lr * lion.gradients[name].sign()
        torch.testing.assert_close(after.whole_tensor(name), want, rtol=1e-6, atol=1e-9)
        momentum = after.whole_tensor(name, "momentum")
        torch.testing.assert_close(momentum, 0.2 * clip * lion.gradients[name], rtol=1e-4, atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("split", EXAMPLE_SPLITS.values(), ids=EXAMPLE_SPLITS)
def test_lion_gives_one_processs_losses_across_a_resume(tmp_path, lion, split):
    begun = train(tmp_path, LION, split, HALF)
    assert_same_bits(train(tmp_path, LION, split).first, begun.last)
    assert_same_run(begun, lion)


@pytest.mark.slow
def test_a_users_muon_matches_the_built_in_one_across_two_layouts(tmp_path, built_in):
    own, want = MUON | {"optimizer.name": f"{OWN}:Muon", "train.micro_batch": 3}, built_in("muon")
    begun = train(tmp_path, own, layout(tensor=2, data=2), GPU, HALF)
    ended = train(tmp_path, own, layout(pipeline=2))
    begun.first = {name.replace(".velocity", ".momentum"): each for name, each in begun.first.items()}
    assert_same_run(begun, want)
    assert_same_updates(ended.last, want.last, want.first, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "plain"), [("adamw", "adam:AdamW"), ("muon", "muon:Muon")])
def test_our_plain_updates_match_their_fast_paths(tmp_path, built_in, name, plain):
    found = train(tmp_path, MUON, {"optimizer.name": f"megadeep.optim.{plain}"})
    assert_same_run(found, built_in(name))
    assert_same_updates(found.last, built_in(name).last, built_in("muon").first, 1e-3)


@pytest.mark.slow
def test_a_matrix_comes_as_out_by_in_and_a_thawed_one_counts_its_own_steps(tmp_path):
    thawing = {"train.freeze": ["*.0.ffn.*"], "phases": [{"after_step": 3, "set": {"train.freeze": []}}]}
    own = {"optimizer.name": f"{OWN}:NumbersRows", "model.layers": 2, "model.ffn_hidden": 51}
    last = train(tmp_path, BRIEF, own, thawing, layout(tensor=2, data=2), GPU, BF16).last
    names = [name.removesuffix(".row") for name in last if name.endswith(".row")]
    assert len(names) == 12 and "embed.tokens.weight.exp_avg" in last
    for name in names:
        assert (last[f"{name}.row"] == torch.arange(len(last[name]))[:, None]).all(), name
        assert (last[f"{name}.step"] == (1 if ".0.ffn." in name else 4)).all(), name


def _moved_in_a_step(world, config):
    """The elements of the buffers that have changed, those of the tensors, and all."""
    phase = build_phase(world, config)
    memory = phase.engine.optimizer.memory
    before = torch.cat([held.weights for held in memory])
    phase.engine.step(phase.batches.for_step(1, 0), 0.1)
    moved = int((torch.cat([held.weights for held in memory]) != before).sum())
    return moved, sum(tensor.numel for tensor in phase.engine.spec.tensors()), len(before)


def test_the_padding_is_never_updated(tmp_path):
    config = small_config(tmp_path, {"optimizer.name": f"{OWN}:Drifts", "model.layers": 2})
    ((moved, parameters, elements),) = on_ranks(1, _moved_in_a_step, config)
    assert moved == parameters < elements


@pytest.mark.slow
def test_its_state_is_exported_averaged_and_grown_without_its_class(tmp_path, lion, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(own_optimizers, "Lion")
        export_safetensors(checkpoint(lion, 4), tmp_path / "export", True)
        average([checkpoint(lion, 2), checkpoint(lion, 3)], tmp_path / "mean", trust_code=True)
        grow(checkpoint(lion, 3), tmp_path / "grown", Growth(8), trust_code=True)
        with pytest.raises(UserError, match="--trust-code"):
            grow(checkpoint(lion, 3), tmp_path / "refused", Growth(8))
    files = [load_file(tmp_path / f"export/{stem}.safetensors") for stem in ("model", "optimizer")]
    assert_same_bits(files[0] | files[1], lion.last)
    momentum = checkpoint(lion, 3).whole_tensor("decoder.layers.1.ffn.up.weight", "momentum")
    assert torch.equal(
        train(tmp_path / "mean", LION).first["decoder.layers.1.ffn.up.weight.momentum"], momentum
    )
    grown = train(tmp_path / "grown", LION, {"model.layers": 8})
    assert torch.equal(grown.first["decoder.layers.2.ffn.up.weight.momentum"], momentum)
    assert not grown.first["decoder.layers.3.ffn.up.weight.momentum"].any()
    assert grown.column("loss")[-1] == pytest.approx(lion.column("loss")[-1], rel=1e-2)


def test_a_class_whose_state_has_changed_cannot_resume(tmp_path, lion):
    config = small_config(tmp_path, LION, {"train.branch_from": lion.folder, "train.steps": 5})
    with pytest.raises(UserError, match=r"has changed since .* now has state \('momentum', 'more'\)"):
        on_ranks(1, _with_more_state, config)


def _with_more_state(world, config):
    own_optimizers.Lion.state = ("momentum", "more")
    build_phase(world, config)


def test_a_checkpoints_stored_defaults_name_no_code(tmp_path, lion):
    saved = checkpoint(lion, 4).manifest
    history = saved.history.model_copy(update={"defaults": {"optimizer.schedule": "os:abort"}})
    config = load_config("tiny", [f"run.dir={tmp_path}"])
    assert settle(config, saved.model_copy(update={"history": history}), False, False).config == config


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Normalises", "another weight when its range is cut"),
        ("ClipsLate", "another weight when its range is cut"),
        ("Counts", r"changes self\.calls"),
        ("Remembers", "two results for the same input"),
        ("Noisy", "draws random numbers"),
        ("Dice", "draws random numbers"),
        ("Divides", "not finite from ordinary gradients, some of them zero"),
        ("Idle", "has not changed the weight"),
        ("Undeclared", r"has left the state \('m',\)"),
        ("Square", r"failed on a weight of shape \[24, 40\]: RuntimeError.*own_optimizers.py, line"),
        ("NoComma", "as a tuple of names"),
        ("Reserved", "the names must differ"),
        ("NeedsOption", "could not be built: KeyError"),
        ("steps_down", r"not a subclass of megadeep\.Optimizer"),
        ("Absent", "cannot be imported"),
    ],
)
def test_an_unsound_optimizer_is_refused(tmp_path, name, message):
    config = small_config(tmp_path, {"optimizer.name": f"{OWN}:{name}"})
    with pytest.raises(UserError, match=message):
        try_optimizer(config.optimizer, torch.device("cpu"))


def test_all_ranks_refuse_it_before_any_file_is_written(tmp_path):
    with pytest.raises(UserError, match="range is cut"):
        train(tmp_path / "run", {"optimizer.name": f"{OWN}:Normalises"}, layout(data=2))
    assert not (tmp_path / "run").exists()


def test_without_a_rate_it_gets_adamws_and_a_warning(tmp_path):
    unset = {"optimizer.lr": None, "train.steps": 0, "model.layers": 1}
    lr = small_config(tmp_path, unset).optimizer.lr
    assert f"gets AdamW's default of {lr:g}" in train(tmp_path, LION, unset).output


def rates(config, steps):
    progress, found = Progress(), []
    for _ in range(steps):
        progress, lr = next_step(config, progress, 0)
        found.append(lr)
    return found


@pytest.mark.parametrize(
    "length",
    [
        {"train.steps": 8},
        {"train.tokens": 8 * 192 - 5},
        {"train.tokens": 8 * 192, "optimizer.warmup_tokens": 2 * 192, "optimizer.warmup_steps": 0},
    ],
)
def test_a_schedule_multiplies_the_warm_up_and_counts_steps_under_train_tokens(tmp_path, length):
    config = small_config(tmp_path, {"optimizer.schedule": f"{OWN}:steps_down", "optimizer.lr": 1}, length)
    assert rates(config, 8) == pytest.approx([0.5, 1, 1, 1, 0.3, 0.3, 0.3, 0.3])


@pytest.mark.parametrize(
    ("name", "message"),
    [("negative_at_last", "at step 10 of 10"), ("dice", "two results"), ("one_argument", "TypeError")],
)
def test_an_unsound_schedule_is_refused(tmp_path, name, message):
    with pytest.raises(UserError, match=message):
        try_schedule(small_config(tmp_path, {"optimizer.schedule": f"{OWN}:{name}"}).optimizer, 10)


@pytest.mark.parametrize(
    "settings",
    [{"optimizer.schedule": f"{OWN}:steps_down", "optimizer.min_lr": 1e-4}, {"optimizer.options.beta": 1}],
)
def test_a_setting_that_nothing_would_read_is_refused(tmp_path, settings):
    with pytest.raises(UserError, match="would have no effect"):
        small_config(tmp_path, settings)
