"""The commands that open a mixture's checkpoint, and `grow --experts`."""

import json

import pytest
import torch

import megadeep
from megadeep import load_config
from megadeep.checkpoint.store import Store
from megadeep.model.spec import VocabularySpec
from megadeep.probe.narrowing import Room, differences, narrowed
from tests.commands import call
from tests.convert.test_grow import grow, newest
from tests.engine.comparison import assert_same_run
from tests.engine.test_families import PAIRS
from tests.experts.support import MODERN, MUON, biases, experts, split
from tests.gpu.support import command_on_gpus
from tests.inference.test_layer_use import SEQUENCES, assert_as_expected
from tests.runs import assert_same_bits, events, train
from tests.train.test_score import SHAPE, Scores, assert_scores

pytestmark = pytest.mark.slow
SOURCE = {"model.layers": 2, "train.steps": 6, "train.stop_after": 3, "train.micro_batch": 6}
SOURCE |= {"optimizer.lr": 1e-2}
MIXTURE = SOURCE | experts(count=4, shared=1) | {"checkpoint.every": 1, "train.eval_every": 3}
TOKENS = torch.randint(256, (2, 3, 16), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return train(tmp_path_factory.mktemp("mixture"), MIXTURE, split(2))


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return train(tmp_path_factory.mktemp("dense"), SOURCE, MODERN, MUON)


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        (PAIRS, "--experts 11 --active 3 --layers 3 --streams 2"),
        (experts(count=3, every=2, shared=1) | {"model.layers": 4}, "--layers 9 --streams 2"),
        (experts(count=3, dense_layers=2) | {"model.layers": 3, "model.residual": "keel"}, "--layers 7"),
    ],
    ids=["all at once", "every", "dense_layers"],
)
def test_growing_keeps_the_function(tmp_path, capsys, settings, options):
    run = train(tmp_path / "old", SOURCE, settings)
    assert "changed by at most" in grow(capsys, run.folder, tmp_path / "new", *options.split())
    old, new = (megadeep.load(tmp_path / name) for name in ("old", "new"))
    inputs = TOKENS[: len(old.spec.config.stacks)]
    torch.testing.assert_close(new(*inputs), old(*inputs), rtol=0, atol=1e-4)
    assert new.spec.config.experts and new.spec.config.layers > old.spec.config.layers


def test_stacking_copies_each_layer_from_one_of_its_kind(tmp_path, capsys):
    settings = SOURCE | experts(count=3, dense_layers=1) | {"model.layers": 3}
    run = train(tmp_path / "old", settings)
    grow(capsys, run.folder, tmp_path / "new", "--layers", 6, "--method", "stack")
    grown = train(tmp_path / "new", settings, {"model.layers": 6, "train.stop_after": 4})
    for new, old in enumerate([1, 2, 1, 1, 2], start=1):
        for name in ("router.balance", "experts.2.down.weight", "experts.2.down.weight.exp_avg"):
            assert torch.equal(
                *(s[f"decoder.layers.{n}.ffn.{name}"] for s, n in ((grown.first, new), (run.last, old)))
            )


def test_the_copies_part_and_the_router_learns_alike_on_a_split_layout(tmp_path, capsys, dense):
    for name in ("one", "split"):
        assert "4 copies of each" in grow(capsys, dense.folder, tmp_path / name, "--experts", 4)
    assert events(tmp_path / "one", "grow")[0]["logit_change"] < 1e-5
    keys = newest(tmp_path / "one").manifest.config["model"]["experts"]
    grown = SOURCE | MODERN | MUON | {"model.experts": keys, "train.stop_after": None}
    single, other = train(tmp_path / "one", grown), train(tmp_path / "split", grown, split(2, tensor=2))
    assert_same_run(other, single)
    ffn = "decoder.layers.1.ffn"
    momentum = dense.last[f"{ffn}.up.weight.momentum"]
    assert torch.equal(single.first[f"{ffn}.experts.3.up.weight.momentum"], momentum / 4)
    ups = [single.last[f"{ffn}.experts.{number}.up.weight"] for number in range(4)]
    assert all((ups[a] - ups[b]).abs().max() > 1e-4 for a in range(4) for b in range(a))
    moved, there = (
        run.last[f"{ffn}.router.weight"] - run.first[f"{ffn}.router.weight"] for run in (single, other)
    )
    assert moved.abs().max() > 1e-4 and (moved - there).norm() < 1e-2 * moved.norm()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--active 2", "--active needs --experts"),
        ("--experts 4 --active 1", "the router could not learn"),
        ("--experts 2 --active 3", "fewer than the 3"),
        ("--experts 2000", "model.experts.count"),
    ],
)
def test_grow_refuses_what_it_cannot_make(dense, tmp_path, capsys, options, message):
    status, _, errors = call(capsys, "grow", dense.folder, tmp_path / "new", *options.split())
    assert (status, message in errors, (tmp_path / "new").exists()) == (2, True, False), errors


def test_a_mixture_gets_no_more_experts(trained, tmp_path, capsys):
    assert "has 4 already" in call(capsys, "grow", trained.folder, tmp_path / "new", "--experts", 8)[2]


def test_average_takes_the_balance_bias_too_and_trains_on(trained, tmp_path, capsys):
    paths = [Store(trained.folder).path(step) for step in (2, 3)]
    status, _, errors = call(capsys, "average", *paths, "--out", tmp_path / "mean")
    assert status == 0, errors
    first, second = (megadeep.load(path).named_weights() for path in paths)
    start = train(tmp_path / "mean", MIXTURE, {"train.stop_after": 4}).first
    torch.testing.assert_close(
        {name: start[name] for name in first}, {n: (first[n] + second[n]) / 2 for n in first}
    )
    assert not any(torch.equal(bias, second[name]) for name, bias in biases(start).items())


def test_inspect_counts_the_total_and_the_active_parameters(trained, capsys):
    (start,) = events(trained.folder, "start")
    summary = json.loads(call(capsys, "inspect", trained.folder, "--json")[1])
    assert summary["parameters"] - summary["active_parameters"] == 2 * 2 * (2 * 32 + 1) * 48
    assert (summary["parameters"], summary["active_parameters"]) == (
        start["parameters"],
        start["active_parameters"],
    )
    text = call(capsys, "inspect", trained.folder)[1]
    assert (
        "2 of 4 experts and 1 shared" in text and f"{summary['active_parameters']:,} of them active" in text
    )


def test_whole_tensors_and_a_saved_module_hold_every_expert_and_bias(trained, tmp_path, capsys):
    assert call(capsys, "export", trained.folder, tmp_path / "tensors", "--optimizer")[0] == 0
    assert call(capsys, "import", tmp_path / "tensors", tmp_path / "back")[::2] == (0, "")
    saved = megadeep.save(megadeep.load(tmp_path / "back"), tmp_path / "saved")
    start = train(
        tmp_path / "run", MIXTURE, {"train.init_from": saved, "train.stop_after": 1}, split(2)
    ).first
    assert_same_bits(*({name: state[name] for name in trained.parameters} for state in (start, trained.last)))


def test_init_partial_starts_the_experts_from_the_seed(dense, tmp_path):
    settings = {"train.init_from": dense.folder, "train.init_partial": True, "train.stop_after": 1}
    start = train(tmp_path / "partial", MIXTURE, MODERN, settings, split(2)).first
    seeded = train(tmp_path / "seeded", MIXTURE, MODERN, {"train.stop_after": 1})
    for name in seeded.parameters:
        assert torch.equal(start[name], (seeded.first if ".ffn." in name else dense.last)[name]), name


def test_a_phase_may_change_the_expert_axis(trained, tmp_path):
    phases = {"phases": [{"after_step": 1, "set": {"parallel.expert": 2}}]}
    run = train(tmp_path, MIXTURE, split(1, data=2), phases)
    assert newest(run.folder).manifest.layout["expert"] == 2
    assert run.column("loss") == pytest.approx(trained.column("loss"), rel=1e-4)
    assert_same_bits(biases(run.last), biases(trained.last))


def test_eval_on_split_gpus_gives_the_validation_loss_and_each_layers_part(trained, tmp_path):
    words = "eval", trained.folder, "--json", "run.device=cuda", "parallel.expert=2"
    statuses, output, errors = command_on_gpus(tmp_path, 2, *words)
    assert statuses == [0, 0], errors
    want = json.loads((trained.folder / "metrics.jsonl").read_text().splitlines()[-1])["valid_loss"]
    assert json.loads(output)["loss"] == pytest.approx(want, rel=1e-5)
    statuses, output, errors = command_on_gpus(
        tmp_path, 2, *words, "--layers", f"data.valid_samples={SEQUENCES}"
    )
    assert statuses == [0, 0], errors
    assert_as_expected(json.loads(output)["layers"], trained.folder, 1e-4)


def test_generate_follows_the_loaded_model_in_a_batch_and_on_a_gpu(trained, tmp_path, capsys):
    model, rows = megadeep.load(trained.folder), [list(b"A clss"), list(b"f")]
    for ids in rows * 6:
        ids.append(int(model(torch.tensor([ids]))[0, -1].argmax()))
    words = "generate", trained.folder, "--prompt=A clss", "--prompt=f", "--json", "--max-new-tokens=6"

    def ids_in(output):
        return [each["ids"] for each in json.loads(output)]

    assert ids_in(call(capsys, *words, "--temperature=0")[1]) == [ids[-6:] for ids in rows]
    statuses, output, errors = command_on_gpus(tmp_path, 1, *words, "--precision=fp32")
    assert statuses == [0], errors
    assert ids_in(output) == ids_in(call(capsys, *words, "--no-cache")[1])


def test_a_hook_scores_sequences_under_an_expert_axis(tmp_path):
    assert_scores(
        train(tmp_path, SHAPE, {"model.layers": 2}, experts(count=4), split(2), callbacks=[Scores()]), 2
    )


def test_probe_narrows_the_experts_with_the_model():
    words = ["model.hidden=4096", "model.experts.ffn_hidden=1024", "parallel.data=2", "parallel.expert=2"]
    narrow = narrowed(
        config := load_config("tiny-moe", [*words, "model.heads=32"]),
        VocabularySpec(259),
        Room("cpu", 1 << 30),
    )
    assert narrow.model.hidden < 4096 and narrow.parallel.expert == 1
    assert differences(config, narrow)["model.experts.ffn_hidden"] == {
        "from": 1024,
        "to": narrow.model.hidden // 4,
    }
