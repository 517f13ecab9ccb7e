import json

import pytest

from benchmarks.runs import PUBLISHED
from megadeep import load_config
from megadeep.config.files import shipped_configs
from megadeep.errors import UserError
from megadeep.model.spec import VocabularySpec
from megadeep.probe.narrowing import Room, differences, narrowed
from megadeep.probe.survey import Survey
from megadeep.probe.transfer import transfer
from tests.commands import MEGADEEP, call, run
from tests.ranks import start
from tests.runs import in_a_process

DEEP = [
    "model.layers=100",
    "model.hidden=32",
    "data.seq_len=16",
    "train.global_batch=4",
    "parallel.pipeline=2",
    "optimizer.depth_scaling=none",
    "optimizer.norm_rate=0.12",
]


@pytest.mark.slow
def test_it_tells_a_rule_that_trains_from_one_that_does_not(tmp_path):
    words = [
        PUBLISHED,
        *DEEP,
        "--rules",
        "deepnorm,post-ln",
        "--lr",
        "1e-5,1e-4,1e-3",
        "--steps",
        "6",
        "--warmup",
        "0",
        "--json",
    ]
    status, out, err = run(*MEGADEEP, "probe", *words, cwd=tmp_path)
    assert (status, err, list(tmp_path.iterdir())) == (0, "", [])
    report = json.loads(out)
    assert (report["layers"], report["narrowed"]) == ({"decoder": 100}, {})
    slow, faster, deepnorm, _, _, post_ln = report["trials"]
    assert faster["output_change"][0] == pytest.approx(10 * slow["output_change"][0], rel=0.1)
    assert post_ln["output_change"][0] > 3 * deepnorm["output_change"][0]
    assert deepnorm["trouble"] is None
    assert any(sign in post_ln["trouble"] for sign in ("same for all tokens", "the first layers"))
    assert len(deepnorm["gradient_by_depth"]["decoder"]) == 5


def trouble_of(name, *overrides, steps=12):
    config = load_config(name, overrides)
    (trial,) = Survey(config).trials([config.model.residual], [config.optimizer.lr], steps, pytest.fail)
    return trial["trouble"]


def healthy_and_too_slow():
    assert [trouble_of(name) for name in shipped_configs() if name.startswith("tiny")] == [None] * 6
    small = ["model.layers=1", "data.seq_len=16", "train.global_batch=8"]
    assert trouble_of(PUBLISHED, *small, steps=150) is None
    assert "no more than how often" in trouble_of(
        PUBLISHED, *small, "optimizer.min_lr=0", "optimizer.lr=1e-7", steps=150
    )


@pytest.mark.slow
def test_the_shipped_configs_raise_no_alarm_and_a_long_probe_sees_who_learns():
    (process := start(healthy_and_too_slow)).join(200)
    assert process.exitcode == 0


@pytest.mark.slow
def test_the_text_says_what_was_narrowed():
    words = ["tiny-encoder-decoder", "train.global_batch=4096", "--steps=2", "--rules=keel"]
    status, out, err = run(*MEGADEEP, "probe", *words)
    assert status == 0, err
    assert all(part in out for part in ("narrowed: train.global_batch 4096 -> ", "encoder gradient", "keel"))


@pytest.mark.parametrize("name", ["deep-1b", "deep-7b", "deepnet-200", "deepnet-1000"])
def test_narrowing_keeps_the_depth_and_the_block(name):
    config = load_config(name)
    narrow = narrowed(config, VocabularySpec(1000), Room("cpu", 16 * 10**9))
    assert narrow.model.stacks == config.model.stacks
    assert narrow.model.ffn_width / narrow.model.hidden == config.model.ffn_width / config.model.hidden
    assert {"model.hidden", "train.global_batch"} <= differences(config, narrow).keys()


def test_a_depth_that_cannot_fit_is_refused():
    with pytest.raises(UserError, match=r"even at model\.hidden=32"):
        narrowed(load_config(PUBLISHED, ["model.layers=100000"]), VocabularySpec(259), Room("cpu", 10**9))


@pytest.mark.parametrize(
    "words",
    [
        ["--lr", "0"],
        ["--lr", "1e-3,nan"],
        ["--rules", "deep"],
        ["--steps", "1"],
        ["--layers", "4,0"],
        ["--hidden", "24"],
        ["--warmup", "200"],
    ],
)
def test_bad_input_is_refused(capsys, words):
    assert call(capsys, "probe", PUBLISHED, *words)[:2] == (2, "")


SMALL = ["model.hidden=32", "model.heads=2", "data.seq_len=16", "train.global_batch=4"]


def _sweep(overrides, depths, widths, lr, steps):
    config = load_config(PUBLISHED, [*SMALL, *overrides])
    return list(Survey(config, depths, widths).trials([config.model.residual], [lr], steps, pytest.fail, 0))


def _first_changes_by_depth(cases):
    return [[trial["output_change"][0] for trial in _sweep(case, [4, 64], [], 1e-4, 2)] for case in cases]


@pytest.mark.slow
def test_derived_multipliers_keep_an_update_the_same_size_at_every_depth():
    cases = [
        ["optimizer.depth_scaling=none"],
        [],
        ["model.residual=deepnorm-skip"],
        ["model.activation=swiglu", "model.beta_placement=output"],
        ["model.arch=encoder"],
        [
            "model.arch=encoder-decoder",
            "model.encoder_layers=24",
            "data.train=builtin:python-docs-pairs",
            "data.seq_len=32",
        ],
    ]
    unscaled, *derived = (deep / shallow for shallow, deep in in_a_process(_first_changes_by_depth, cases))
    assert unscaled > 4
    assert all(0.5 < growth < 2 for growth in derived), derived


def _verdicts_by_width(optimizer):
    words = ["model.layers=2", f"optimizer.name={optimizer}"]
    sweeps = (
        _sweep([*words, f"optimizer.base_hidden={base}"], [], [32, 256], 1e-4, 2) for base in ("null", 32)
    )
    return [transfer(trials)[0] for trials in sweeps]


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_base_hidden_keeps_an_update_the_same_size_at_every_width(optimizer):
    without, carried = in_a_process(_verdicts_by_width, optimizer)
    assert "an update moves a larger model" in without["trouble"]
    assert (carried["trouble"], carried["change_growth"]) == (None, pytest.approx(1, abs=0.5))


def _troubles_at_a_high_rate():
    words = ["data.seq_len=64", "train.global_batch=8"]
    recipes = ([*words, f"optimizer.depth_scaling={recipe}"] for recipe in ("none", "derived"))
    return [_sweep(recipe, [4], [], 1e-2, 12)[0]["trouble"] for recipe in recipes]


@pytest.mark.slow
def test_it_warns_of_the_collapse_that_the_derived_multipliers_prevent():
    unscaled, derived = in_a_process(_troubles_at_a_high_rate)
    assert ("collapses" in unscaled, derived) == (True, None)


@pytest.mark.slow
def test_one_call_sweeps_depths_and_widths():
    words = [PUBLISHED, *SMALL, "--layers=2,1", "--hidden=16,128", "--steps=2", "--warmup=1"]
    status, out, err = run(*MEGADEEP, "probe", *words)
    assert status == 0, err
    rows = [line.split()[1] for line in out.splitlines() if line.startswith("deepnorm")]
    assert rows == ["1×16", "1×128", "2×16", "2×128"]
    assert all(part in out for part in ("transfer under deepnorm: ", "optimizer.base_hidden=16 carries"))


@pytest.mark.parametrize(
    ("best", "troubled", "verdict"),
    [(2, None, None), (4, None, "the best learning rate moves 4.0×"), (1, 4, "fails in a larger one")],
)
def test_the_verdict_on_transfer(best, troubled, verdict):
    trials = [
        {"rule": "keel", "layers": layers, "hidden": 8, "lr": lr, "output_change": [lr] * 100}
        | {
            "loss": [abs(lr - own_best)] * 101,
            "trouble": "collapse" if (layers, lr) == (9, troubled) else None,
        }
        for layers, own_best in ((3, 1), (9, best))
        for lr in (1, 2, 4)
    ]
    (found,) = transfer(trials)
    assert [each["lr"] for each in found["best_lr"]] == [1, best]
    assert verdict in found["trouble"] if verdict else found["trouble"] is None


@pytest.mark.slow
def test_by_default_it_runs_long_enough_and_says_none_seen_only_of_the_run_itself():
    def verdict(*words):
        status, out, err = run(
            *MEGADEEP, "probe", PUBLISHED, "model.layers=16", "train.global_batch=8", *words
        )
        assert status == 0, err
        (line,) = (line for line in out.splitlines() if line.startswith("deepnorm"))
        return line

    # A warm-up lets this one pass its first steps, and it collapses later.
    late = ["optimizer.lr=2e-2", "train.steps=200"]
    assert verdict(*late, "--steps=5", "--warmup=4").endswith(
        "unknown; not tried: steps after the first 5; its warm-up of 20 steps"
    )
    assert any(sign in verdict(*late) for sign in ("collapses", "how often tokens occur"))
    assert verdict("optimizer.lr=2e-3").endswith("none seen")
