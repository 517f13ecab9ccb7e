"""DeepSpeed's config. DeepSpeed's own schedulers are the reference."""

import json
import re

import pytest

from megadeep import load_config
from megadeep.config.loading import value_at
from megadeep.errors import UserError
from megadeep.migrate.ds_config.table import TRANSLATED
from megadeep.migrate.run import load_with_deepspeed_config
from tests.commands import call
from tests.migrate.references import deepspeed_rates, migrated, our_steps
from tests.runs import column

ADAM = {"type": "Adam", "params": {"lr": 0.002}}
AUTO = {
    **dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu"), "auto"),
    **dict.fromkeys(("gradient_accumulation_steps", "gradient_clipping"), "auto"),
    "fp16": {"enabled": False, "loss_scale": 0},
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")},
    "scheduler": {
        "type": "WarmupCosineLR",
        "params": {"cos_min_ratio": 0.1} | dict.fromkeys(("warmup_num_steps", "total_num_steps"), "auto"),
    },
    "zero_optimization": {"stage": 2, "reduce_bucket_size": "auto"},
}


@pytest.fixture
def file(tmp_path):
    def write(settings):
        path = tmp_path / "ds_config.json"
        path.write_text(settings if isinstance(settings, str) else json.dumps(settings))
        return path

    return write


@pytest.mark.parametrize("shape", [{}, {"warmup_type": "linear"}], ids=["log", "linear"])
@pytest.mark.parametrize(
    ("kind", "params"),
    [
        ("WarmupLR", {}),
        ("WarmupLR", {"warmup_min_lr": 1e-4, "warmup_max_lr": 3e-3}),
        ("WarmupDecayLR", {"total_num_steps": 30}),
        ("WarmupDecayLR", {"total_num_steps": 30, "warmup_min_lr": 1e-4, "warmup_max_lr": 3e-3}),
        ("WarmupCosineLR", {"total_num_steps": 30}),
        ("WarmupCosineLR", {"total_num_steps": 30, "warmup_min_ratio": 0.2, "cos_min_ratio": 0.1}),
    ],
)
def test_the_rates_are_deepspeeds(file, kind, params, shape):
    params = params | shape | {"warmup_num_steps": 8}
    path = file({"optimizer": ADAM, "scheduler": {"type": kind, "params": params}})
    config, _ = load_with_deepspeed_config("tiny", ["train.steps=40"], str(path), None, accepts=False)
    ours = [lr for _, lr in our_steps(config)]
    theirs = list(deepspeed_rates(kind, params, 0.002, 41))
    # DeepSpeed counts its straight lines from 0, and its curves from 1.
    warmup = theirs[1:9] if shape else theirs[:8]
    if shape and kind == "WarmupCosineLR":
        warmup[-1] = 0.002  # It goes from the line to the curve without touching the peak.
    assert ours == pytest.approx(warmup + (theirs[9:] if kind == "WarmupDecayLR" else theirs[8:40]), rel=1e-9)


@pytest.mark.parametrize(
    ("batch", "micro_batch", "passes", "expected"),
    [
        (48, 3, None, (48, 3)),
        (48, None, 2, (48, 6)),
        (48, None, None, (48, 12)),
        (None, 3, 5, (60, 3)),
        (None, 3, None, (12, 3)),
        ("auto", 3, 5, (60, 3)),
        ("auto", 2, "auto", (16, 2)),
        ("auto", "auto", 1, (16, 4)),
    ],
)
def test_the_batch_on_four_data_ranks(file, batch, micro_batch, passes, expected):
    names = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    path = file(dict(zip(names, (batch, micro_batch, passes), strict=True)))
    config, _ = load_with_deepspeed_config("tiny", ["parallel.tensor=2"], str(path), 8, accepts=False)
    assert (config.train.global_batch, config.train.micro_batch) == expected


def test_auto_leaves_the_configs_values_and_overrides_replace_both(file):
    typed = ["optimizer.lr=0.02", "parallel.zero=3"]
    config, _ = load_with_deepspeed_config("tiny", typed, str(file(AUTO)), None, accepts=False)
    stated = ["optimizer={name: adamw, schedule: cosine, warmup_shape: log, min_lr: 0.002}"]
    assert config == load_config("tiny", [*stated, *typed])


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        (
            '{"optimizer": {"type": "adam", "params": {"lr": 1e-2}}}',
            "optimizer.name=adamw optimizer.betas.1=0.999 "
            "optimizer.weight_decay=0.0 optimizer.depth_scaling=none optimizer.base_hidden=None "
            "optimizer.schedule=constant optimizer.warmup_steps=0",
        ),
        ('{"zero_optimization": {"stage": 0, "cpu_offload": true}}', "parallel.zero=1 parallel.offload=True"),
        (
            '{"zero_optimization": {"stage": 3, "zero_hpz_partition_size": 8, '
            '"offload_param": {"device": "none"}}}',
            "parallel.zero=3 parallel.zero_ranks=8 parallel.offload=False",
        ),
        (
            '{"zero_optimization": {"mics_shard_size": 4, "offload_optimizer": {"device": "nvme"}}}',
            "parallel.zero_ranks=4 parallel.offload=True",
        ),
        (
            '{"fp16": {"enabled": true}, "curriculum_learning": {"enabled": false, "a": 1}}',
            "train.precision=bf16",
        ),
        (
            '{\n// as DeepSpeed allows\n"bf16": {"enabled": false},\n"gradient_clipping": 0,\n}',
            "train.precision=fp32 optimizer.clip_norm=0.0",
        ),
        (
            '{"train_batch_size": 6, "wandb": {"enabled": true, "project": "1"}}',
            "train.micro_batch=1 monitor.wandb=1",
        ),
    ],
)
def test_settings(tmp_path, file, text, settings):
    found = migrated(tmp_path, files=[file(text)])[0].sections()
    keys = [setting.partition("=")[0] for setting in settings.split()]
    assert [f"{key}={value_at(found, key)}" for key in keys] == settings.split()


@pytest.mark.parametrize("kind", [None, "WarmupLR", "WarmupCosineLR"])
def test_the_configs_other_rates_may_lie_above_the_new_peak(tmp_path, file, kind):
    (base := tmp_path / "base.yaml").write_text(
        "extends: tiny\noptimizer: {min_lr: 0.003, initial_lr: 0.003}"
    )
    path = file(
        {"optimizer": ADAM}
        | ({"scheduler": {"type": kind, "params": {"warmup_num_steps": 2}}} if kind else {})
    )
    config, _ = load_with_deepspeed_config(str(base), [], str(path), None, accepts=False)
    assert max(lr for _, lr in our_steps(config)) == 0.002


@pytest.mark.parametrize(
    ("typed", "last"), [("optimizer.schedule=constant", 1e-3), ("train.tokens=20480", 0)]
)
def test_an_override_also_replaces_the_keys_that_it_rules_out(file, typed, last):
    path = file(
        {"scheduler": {"type": "WarmupDecayLR", "params": {"warmup_num_steps": 2, "total_num_steps": 9}}}
    )
    config, _ = load_with_deepspeed_config("tiny", [typed], str(path), None, accepts=False)
    assert [*our_steps(config)][-1][1] == last


def test_what_is_not_exact_is_noted(tmp_path, file):
    (base := tmp_path / "base.yaml").write_text(
        "extends: tiny\nphases: [{after_step: 5, set: {optimizer.lr: 0.1}}]"
    )
    settings = {
        "optimizer": {"type": "AdamW", "params": {"lr": 0.002, "weight_decay": 0.1}},
        "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_min_lr": "auto"}},
    }
    config, report = migrated(tmp_path, files=[file(settings)], base=str(base))
    assert (
        "spares norms and biases" in report and "phases.0: from there on, the config's optimizer.lr" in report
    )
    assert config.optimizer.min_lr == 0 and "leaves the value" not in report


def test_no_key_passes_in_silence(tmp_path, file):
    plain, silent = migrated(tmp_path, files=[file({"dump_state": True})])[0], []
    for key in " ".join(TRANSLATED).split():
        for value in (True, 2, "cpu"):
            try:
                config, report = migrated(tmp_path, files=[file({key: value})], ranks=1)
            except UserError:
                continue
            silent += [key] * (config == plain and key not in report)
    assert not silent


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"optimizer": {"type": "Lamb"}}, "optimizer.type Lamb"),
        (
            {"optimizer": {"type": "Adam", "params": {"adam_w_mode": False, "weight_decay": 0.1}}},
            "adam_w_mode",
        ),
        ({"optimizer": {"type": ""}}, "optimizer.type"),
        ({"scheduler": {"type": "OneCycle"}}, "scheduler.type OneCycle"),
        ({"zero_optimization": {"zero_quantized_gradients": True}}, "not quantised"),
        ({"curriculum_learning": {"enabled": True}}, "curriculum_learning"),
        ({"gradient_cliping": 1}, "gradient_cliping: megadeep does not know this key"),
    ],
)
def test_other_maths_is_refused_unless_it_is_accepted(tmp_path, file, capsys, settings, named):
    for command in (["migrate"], ["train", "tiny", "--deepspeed_config"], ["train", "tiny", "--deepspeed"]):
        status, out, err = call(capsys, *command, file(settings))
        assert (status, out) == (2, "") and named in err
    assert named in migrated(tmp_path, files=[file(settings)], accepts=True)[1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": 1,\n"b": [}', "line 2: not valid JSON"),
        ('{"a": 1,\n"b": {"c": True},\n"d": "#"\n}', "line 2: not valid JSON: Expecting value"),
        ("[1]", "as one JSON object"),
        ('{"fp16": {}, "fp16": {}}', "duplicate key fp16"),
        ('{"train_batch_size": "8"}', 'train_batch_size must be a whole number, not "8"'),
        ('{"train_batch_size": 0}', "must be 1 or more"),
        ('{"train_micro_batch_size_per_gpu": 2}', "--ranks N"),
        ('{"zero_optimization": {"stage": 4}}', "parallel.zero=4"),
        ('{"a": ' * 2000, "not valid JSON"),
    ],
    ids=lambda text: text[:30],
)
def test_mistakes(tmp_path, file, text, message):
    with pytest.raises(UserError, match=re.escape(message)):
        migrated(tmp_path, files=[file(text)])


def test_train_takes_its_steps_as_the_config_says(tmp_path, file, capsys):
    """tests/train/test_launchers.py does so under the `deepspeed` launcher."""
    curve = {"warmup_num_steps": 2, "warmup_max_lr": 3e-3, "total_num_steps": 4}
    path = file(
        {"train_batch_size": 6, "scheduler": {"type": "WarmupDecayLR", "params": curve}, "steps_per_print": 1}
    )
    small = ["model.layers=1", "data.valid=0", "train.eval_every=0", f"run.dir={tmp_path / 'run'}"]
    status, _, err = call(capsys, "train", "tiny", "--deepspeed_config", path, *small)
    assert status == 0 and "steps_per_print: megadeep has its own logs" in err
    assert column(tmp_path / "run", "lr") == pytest.approx([0, 3e-3, 1.5e-3, 0])
    assert column(tmp_path / "run", "tokens_read") == [6 * 64 * step for step in (1, 2, 3, 4)]
