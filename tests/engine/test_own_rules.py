"""`megadeep.Rule` and `megadeep.add_loss` in whole runs, and in the commands that open their checkpoints."""

import json
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import megadeep
from megadeep.data import open_data
from megadeep.errors import UserError
from megadeep.model.own.losses import with_terms
from megadeep.model.transformer import Transformer
from tests.commands import call
from tests.engine.comparison import assert_same_gradients, assert_same_run
from tests.engine.test_families import ENCODER, PAIRS
from tests.gpu.support import BF16, GPU
from tests.gpu.test_cuda_graphs import EXACT, GRAPHS, assert_same_results, verdicts
from tests.model import own_rules
from tests.model.models import named_gradients, random_model, spec_of
from tests.ranks import on_ranks
from tests.runs import (
    ALL_MEMORY_OPTIONS,
    EXAMPLE_SPLITS,
    assert_same_bits,
    build_phase,
    layout,
    lines,
    multipliers_by_name,
    small_config,
    train,
)

RULES, LAYERS = "tests.model.own_rules:", "tests.model.own_classes:"
SHORT = {"model.layers": 4, "train.steps": 4, "train.micro_batch": 3}
GATED = {"model.residual": LAYERS + "Gated"}
SPARSE = {"model.ffn_class": LAYERS + "Sparse", "model.options.sparsity": 0.5}
STREAMS = {"model.residual": RULES + "Streams"}


@pytest.mark.slow
@pytest.mark.parametrize("example", [GATED, SPARSE], ids=["rule", "added loss"])
def test_an_example_gives_one_processs_losses_on_each_layout_across_a_resume(tmp_path, example):
    single = train(tmp_path / "one", SHORT, example)
    for number, split in enumerate(EXAMPLE_SPLITS.values()):
        begun = train(tmp_path / str(number), SHORT, example, split, {"train.stop_after": 2})
        assert_same_bits(train(begun.folder, SHORT, example, split).first, begun.last)
        assert_same_run(begun, single)
        if example is SPARSE:
            assert begun.column("loss/sparsity") == pytest.approx(single.column("loss/sparsity"), rel=1e-5)


@pytest.mark.parametrize("name", ["gated_rule", "lion", "sparse_layer", "weighted_loss"])
def test_the_examples_are_short(name):
    assert len((Path(__file__).parents[2] / f"examples/{name}.py").read_text().splitlines()) < 40


@pytest.mark.parametrize(
    ("own", "built_in", "settings"),
    [
        ("DeepNorm", "deepnorm", {"optimizer.base_hidden": 16}),
        pytest.param("DeepNorm", "deepnorm", PAIRS | {"optimizer.name": "muon"}, marks=pytest.mark.slow),
        pytest.param("PreNorm", "pre-ln", {}, marks=pytest.mark.slow),
    ],
)
def test_a_rule_that_a_user_writes_matches_the_built_in_one(tmp_path, own, built_in, settings):
    theirs = train(tmp_path / "own", SHORT, settings, {"model.residual": RULES + own})
    ours = train(tmp_path / "built-in", SHORT, settings, {"model.residual": built_in})
    for part in ("first", "gradients", "parameters"):
        tensors = {name.replace("_rule.norm", "_norm"): each for name, each in getattr(theirs, part).items()}
        setattr(theirs, part, tensors)
    assert_same_run(theirs, ours)
    moves = [
        {name: run.parameters[name] - run.first[name] for name in ours.parameters} for run in (theirs, ours)
    ]
    assert_same_gradients(*moves, 1e-2)  # So each tensor has had the same learning rate.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "split"),
    [({}, layout(2, 2) | ALL_MEMORY_OPTIONS), (PAIRS, layout(pipeline=4)), (ENCODER | GPU, layout(1, 2, 2))],
    ids=["decoder", "pairs", "encoder on GPUs"],
)
def test_a_wider_stream_crosses_the_stages(tmp_path, family, split):
    settings = SHORT | family | STREAMS | {"model.ffn_class": LAYERS + "Experts", "optimizer.name": "muon"}
    assert_same_run(train(tmp_path / "split", settings, split), train(tmp_path / "one", settings))


@pytest.mark.slow
def test_both_compile_and_are_recomputed(tmp_path):
    settings = SHORT | GATED | SPARSE | {"model.layers": 1, "monitor.layers_every": 3}
    compiled = train(tmp_path / "compiled", settings, {"train.compile": True, "parallel.recompute": "full"})
    assert_same_run(compiled, train(tmp_path / "eager", settings))


@pytest.mark.slow
def test_cuda_graphs_replay_both(tmp_path):
    settings = EXACT | STREAMS | SPARSE | BF16 | layout(pipeline=2) | {"model.arch": "encoder"}
    replayed = train(tmp_path / "graphs", settings, GRAPHS)
    assert [used for used, _ in verdicts(replayed)] == [True]
    assert_same_results(replayed, train(tmp_path / "eager", settings))


def test_an_added_loss_is_the_whole_batchs_mean_though_few_tokens_count(tmp_path):
    settings = ENCODER | SPARSE | {"train.steps": 1, "model.dropout": 0}
    run, config = train(tmp_path, settings), small_config(tmp_path, settings)
    model = Transformer(megadeep.load(tmp_path, trust_code=True).spec)
    model.initialise(config.run.seed)
    terms = []
    for block in model.stage.blocks().values():
        block.ffn.sublayer.module.up.register_forward_hook(
            lambda _, x, out: terms.append(out.relu().mean() / 2)
        )
    batch = open_data(config.data, config.run.seed, None, "encoder").train.batch(range(12))
    inputs, targets = (torch.as_tensor(each).long() for each in (batch.inputs, batch.targets))
    assert 0 < (targets >= 0).float().mean() < 0.3
    loss = F.cross_entropy(model(inputs).mT, targets.where(targets >= 0, -100)) + sum(terms)
    loss.backward()
    (line,) = lines(tmp_path / "metrics.jsonl")
    assert (line["loss"], line["loss/sparsity"]) == pytest.approx((loss.item(), sum(terms).item()), rel=1e-5)
    assert_same_gradients(run.gradients, named_gradients(model), 1e-4)


def test_add_loss_does_nothing_outside_a_layer():
    megadeep.add_loss("outside", torch.ones(2))
    assert with_terms(lambda: None) == (None, [])


@pytest.mark.parametrize(
    ("key", "name", "message"),
    [
        ("residual", "torch.nn:Linear", "not a subclass of megadeep.Rule"),
        ("residual", RULES + "Indexless", "the sublayer's index"),
        ("residual", RULES + "Formless", "must define forward"),
        ("residual", RULES + "Centring", "mixes tokens in forward"),
        ("residual", RULES + "Skipping", "draws random numbers"),
        ("residual", RULES + "InPlace", "changes its input"),
        ("residual", RULES + "Halving", r"must give branch \[6, 24\], not \[6, 12\]"),
        ("residual", RULES + "Rounding", "float32"),
        ("residual", RULES + "Adding", "calls add_loss"),
        ("residual", RULES + "Ragged", "no multiple of model.hidden"),
        ("residual", RULES + "Uncollapsed", "must collapse"),
        ("residual", RULES + "Unbound", "static method"),
        ("residual", RULES + "Vanishing", "α and β between"),
        ("residual", RULES + "Misplaced", "stream_norm"),
        ("residual", RULES + "Normalising", "mixes tokens in forward"),
        ("residual", RULES + "DropsInTheMiddle", "draws random numbers"),
        ("residual", RULES + "WarmsUp", "changes calls in each forward pass"),
        ("residual", RULES + "Orphan", r"must call super\(\).__init__"),
        (
            "residual",
            RULES + "Needy",
            r"KeyError: 'gain' \(.*own_rules.py, line \d+\); set model.options.gain$",
        ),
        ("residual", RULES + "Branchless", "failed in its trial, with the index 0: TypeError"),
        ("ffn_class", LAYERS + "Scalar", "one value for each of its 2 sequences"),
        ("ffn_class", LAYERS + "Pooled", "mixes the sequences of a batch in its loss 'term'"),
    ],
)
def test_what_would_depend_on_the_layout_is_refused_by_name(key, name, message):
    with pytest.raises(UserError, match=f"model.{key}={name} .*{message}"):
        spec_of(**{key: name})


def test_a_rule_keeps_an_alpha_of_its_own():
    def alpha(name):
        return random_model(residual=RULES + name).stage.blocks()["decoder", 1].rules[0].module.alpha

    assert (alpha("Bare"), alpha("DeepNorm"), type(alpha("ReZero"))) == (3, 6**0.25, nn.Parameter)


def test_a_phase_cannot_reshape_a_parameter(tmp_path):
    phases = {"phases": [{"after_step": 2, "set": {"model.options.width": 32}}]}
    with pytest.raises(
        UserError, match=r"phases\.0: model\.options cannot .* decoder\.layers\.0\.attn_rule\.alpha"
    ):
        train(tmp_path / "run", {"model.residual": RULES + "ReZero"}, phases)
    assert not (tmp_path / "run").exists()


def _resume_with_other_constants(world, config):
    own_rules.DeepNorm.constants = staticmethod(lambda depth: (3, 1))
    build_phase(world, config)


def test_a_resume_refuses_a_rule_whose_constants_were_edited(tmp_path):
    settings = SHORT | {"model.residual": RULES + "DeepNorm"}
    train(tmp_path, settings, {"train.stop_after": 1})
    with pytest.raises(UserError, match="has changed its constants"):
        on_ranks(1, _resume_with_other_constants, small_config(tmp_path, settings))


def test_options_that_no_class_would_read_are_refused():
    with pytest.raises(UserError, match=r"model\.options would have no effect"):
        small_config("unused", {"model.options.width": 2})


@pytest.mark.slow
def test_a_layer_that_takes_one_length_is_scored_at_that(tmp_path):
    (tmp_path / "quiz.jsonl").write_text('{"context": "a", "choices": ["b", "c"], "answer": 0}')
    settings = {"model.attention_class": LAYERS + "Mixer", "data.seq_len": 64, "train.steps": 1}
    run = train(tmp_path / "run", SHORT, settings, {"train.benchmarks.quiz": tmp_path / "quiz.jsonl"})
    assert run.column("benchmark/quiz")[0] in (0, 1)


def test_a_rules_own_multiplier_replaces_the_derived_one():
    found = multipliers_by_name(small_config("unused", STREAMS))
    assert found["decoder.layers.1.attn_rule.read"].lr == 0.5


def test_a_multiplier_for_no_group_is_refused_before_any_work(tmp_path):
    with pytest.raises(UserError, match=r"multiplier for 'attn\.o', but the groups are"):
        train(tmp_path / "run", {"model.residual": RULES + "Misnamed"})
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_the_commands_take_a_rule_and_import_it_only_with_trust(tmp_path, capsys, monkeypatch):
    run = train(tmp_path / "run", SHORT, GATED)
    monkeypatch.delitem(sys.modules, "tests.model.own_classes", raising=False)
    for words in (["eval"], ["generate"], ["grow", tmp_path / "deep", "--layers=8"]):
        status, _, err = call(capsys, words[0], run.folder, *words[1:])
        assert (status, "--trust-code" in err) == (2, True)
    assert call(capsys, "inspect", run.folder)[0] == 0
    assert call(capsys, "report", run.folder, "--out", tmp_path / "report.html")[0] == 0
    assert "tests.model.own_classes" not in sys.modules

    result = json.loads(call(capsys, "eval", run.folder, "--trust-code", "--json", "--layers")[1])
    assert result["loss"] == pytest.approx(lines(run.folder / "metrics.jsonl")[-1]["valid_loss"], rel=1e-6)
    assert len(result["layers"]) == 4
    words = ["--trust-code", "--json", "--prompt=ab", "--temperature=0", "--max-new-tokens=4"]
    model, ids = megadeep.load(run.folder, trust_code=True), [*b"ab"]
    for token in json.loads(call(capsys, "generate", run.folder, *words)[1])["ids"]:
        assert token == model(torch.tensor([ids]))[0, -1].argmax()
        ids.append(token)
    growth = "grow", run.folder, tmp_path / "deep", "--layers=8", "--method=stack", "--trust-code"
    assert call(capsys, *growth)[0] == 0
    assert megadeep.load(tmp_path / "deep", trust_code=True).spec.constants == {"decoder": (2, 64**-0.25)}
