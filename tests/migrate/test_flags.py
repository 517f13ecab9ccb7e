"""Megatron-LM's flags. megatron-core's own model and scheduler are the reference."""

import json
import re
from pathlib import Path

import pytest

from megadeep.config.loading import value_at
from megadeep.errors import UserError
from megadeep.migrate.megatron.table import NO_EFFECT, REFUSED, TRANSLATED
from megadeep.migrate.reference import reference
from megadeep.migrate.run import migrate
from tests.commands import call
from tests.migrate.references import LLAMA, SMALL, megatron_parameters, megatron_steps, migrated, our_steps
from tests.ranks import on_ranks
from tests.runs import column

BASE = f"{SMALL} --train-iters 40"
MIXTURE = f"{LLAMA} --num-experts 4"
PAGE = Path(__file__).parents[2] / "docs/migrating.md"
WSD = "--train-iters 40 --lr-decay-iters 36 --lr-decay-style WSD --lr-wsd-decay-iters 10"


@pytest.mark.parametrize(
    ("flags", "curve", "options"),
    [
        ("--train-iters 40 --lr-warmup-iters 1", ("linear", 8, 320), {"iters": 40}),
        (
            "--train-iters 40 --lr-decay-iters 30 --lr-warmup-fraction .05 --lr-decay-style cosine "
            "--min-lr 1e-4",
            ("cosine", 12, 240),
            {"iters": 40, "min_lr": 1e-4},
        ),
        (
            "--train-iters 40 --lr-decay-iters 90 --lr-warmup-iters 5 --lr-warmup-init 1e-5",
            ("linear", 40, 720),
            {"iters": 40, "init_lr": 1e-5},
        ),
        (
            "--train-samples 333 --lr-warmup-samples 21 --lr-decay-samples 300 "
            "--lr-decay-style inverse-square-root",
            ("inverse-square-root", 21, 300),
            {"samples": 333},
        ),
        ("--train-samples 333 --lr-warmup-samples 16", ("linear", 16, 333), {"samples": 333}),
        ("--train-iters 9 --lr-decay-iters 5 --lr-decay-style constant", ("constant", 0, 40), {"iters": 9}),
        (
            "--train-iters 99 --train-tokens 5000 --lr-warmup-tokens 400 --lr-decay-tokens 4000",
            ("linear", 25, 250),
            {"iters": 40},
        ),
        *(
            (
                f"--train-samples 333 --rampup-batch-size 2 2 {length} --lr-warmup-samples 30",
                ("linear", 30, 333),
                {"samples": 333, "ramp": (2, 2, length)},
            )
            for length in (2, 100, 600)
        ),
        *(
            (
                WSD + f" --lr-wsd-decay-style {shape}" * (shape != "exponential"),
                ("WSD", 0, 288),
                {"iters": 40, "wsd_decay_steps": 80, "lr_wsd_decay_style": shape},
            )
            for shape in ("exponential", "linear", "cosine", "minus_sqrt")
        ),
    ],
)
def test_each_step_has_megatrons_batch_and_rate(tmp_path, flags, curve, options):
    pytest.importorskip("megatron.core")
    batches, rates = zip(*our_steps(migrated(tmp_path, f"{SMALL} {flags}")[0]), strict=True)
    their_batches, their_rates = zip(*megatron_steps(8, 1e-3, *curve, **options), strict=True)
    assert batches == their_batches
    assert rates == pytest.approx(their_rates, rel=1e-9, abs=1e-18)


def test_without_a_warm_up_the_rate_lies_between_the_one_that_megatron_applies_and_logs(tmp_path):
    pytest.importorskip("megatron.core")
    logged = [lr for _, lr in megatron_steps(8, 1e-3, "linear", 0, 320, iters=40)]
    ours = [lr for _, lr in our_steps(migrated(tmp_path, BASE)[0])]
    assert all(low <= lr <= high for low, lr, high in zip(logged, ours, [1e-3, *logged[:-1]], strict=True))


_LLAMA = {"swiglu": True, "normalization": "RMSNorm", "add_bias_linear": False, "positions": "rope"}
MODELS = {
    "": {},
    "--qk-layernorm --kv-channels 16 --ffn-hidden-size 100": {
        "qk_layernorm": True,
        "kv_channels": 16,
        "ffn_hidden_size": 100,
    },
    f"{LLAMA} --group-query-attention --untie-embeddings-and-output-weights": _LLAMA
    | {"ffn_hidden_size": 256, "num_query_groups": 1, "tied": False},
    f"{MIXTURE} --num-query-groups 2 --moe-ffn-hidden-size 32 --moe-shared-expert-intermediate-size 64 "
    "--moe-layer-freq [0]+[1]*3": _LLAMA
    | {
        "ffn_hidden_size": 256,
        "num_moe_experts": 4,
        "moe_ffn_hidden_size": 32,
        "moe_layer_freq": [0, 1, 1, 1],
    }
    | {"moe_shared_expert_intermediate_size": 64},
}


def sizes(world):
    shape = {"num_layers": 4, "hidden_size": 96, "num_attention_heads": 4}
    return [megatron_parameters(384, 16, **shape, **options) for options in MODELS.values()]


def test_plan_counts_the_parameters_of_megatrons_model(tmp_path, capsys):
    pytest.importorskip("megatron.core.models.gpt")
    counts = []
    for flags in MODELS:
        migrated(tmp_path, f"{BASE} {flags}")
        plan = json.loads(call(capsys, "plan", tmp_path / "migrated.yaml", "--json")[1])
        # `plan` also counts the three routers' balance biases, which Megatron-LM keeps as buffers.
        counts.append(plan["parameters"] - 3 * 4 * (MIXTURE in flags))
    assert [counts] == on_ranks(1, sizes)


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        (
            "",
            "model.residual=pre-ln model.dropout=0.1 model.init_std=0.02 model.norm_eps=1e-05 run.seed=1234 "
            "model.activation=gelu-tanh optimizer.betas.1=0.999 optimizer.min_lr=0.0 "
            "optimizer.warmup_steps=0 optimizer.depth_scaling=none train.precision=fp32 "
            "monitor.on_spike=ignore data.valid=0.031",
        ),
        ("--bf16 --fp8-format hybrid", "train.precision=fp8"),
        ("--no-bias-gelu-fusion --fp16", "model.activation=gelu train.precision=bf16"),
        ("--tensor_model_parallel_size=2 --sequence-parallel", "model.vocab_size=512 parallel.sequence=True"),
        ("--tokenizer-type NullTokenizer --vocab-size 384", "model.vocab_size=512"),
        (
            "--data-path 3 a 1 b --split 8,1,1",
            "data.train.1.weight=1.0 data.valid=0.2 data.valid_samples=800",
        ),
        ("--train-data-path a b", "data.train.1.weight=None data.valid=0.0 train.eval_every=0"),
        (f"{LLAMA} --use-rope-scaling --window-size 7,0", "model.rope_scaling.factor=8.0 model.window=8"),
        ("--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1", "parallel.chunks=2"),
        (
            "--recompute-granularity full --recompute-method block --recompute-num-layers 2",
            "parallel.recompute=2",
        ),
        (
            "--recompute-activations --optimizer-cpu-offload",
            "parallel.recompute=selective parallel.offload=True",
        ),
        ("--use-megatron-fsdp --data-parallel-sharding-strategy optim_grads", "parallel.zero=2"),
        ("--zero-stage 0 --num-distributed-optimizer-instances 2", "parallel.zero=1 parallel.zero_ranks=4"),
        (
            "--decoupled-lr 4e-3",
            "optimizer.groups.0.lr_scale=4.0 optimizer.groups.1.match=*.positions.weight",
        ),
        (MIXTURE, "model.experts.scale=1.0 model.experts.normalise=True model.experts.balance=none"),
        (f"{MIXTURE} --moe-aux-loss-coeff 0.02 --micro-batch-size 1", "model.experts.balance=sequence"),
        (f"{MIXTURE} --moe-layer-freq ([0,1])*2", "model.experts.every=2"),
    ],
)
def test_settings(tmp_path, flags, settings):
    found = migrated(tmp_path, f"{BASE} {flags}", ranks=8)[0].sections()
    keys = [setting.partition("=")[0] for setting in settings.split()]
    assert [f"{key}={value_at(found, key)}" for key in keys] == settings.split()


def test_of_two_lengths_the_shorter_holds(tmp_path):
    config, report = migrated(tmp_path, f"{BASE} --train-samples 800")
    assert config.train.steps == 40 and "--train-iters, --train-samples: the run ends at" in report


def test_a_tokenizer_at_hand_gives_the_vocabulary(tmp_path):
    from tokenizers import Tokenizer, models

    Tokenizer(models.WordLevel({f"w{n}": n for n in range(130)}, "w0")).save(str(tmp_path / "tokenizer.json"))
    flags = f"{BASE} --data-path a --tokenizer-type HuggingFaceTokenizer"
    flags += f" --tokenizer-model {tmp_path}/tokenizer.json"
    config, report = migrated(tmp_path, flags)
    assert (config.model.vocab_size, config.data.tokenizer) == (256, f"{tmp_path}/tokenizer.json")
    assert "--vocab-size" in report


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (BASE.replace("--attention-dropout 0", ""), "--attention-dropout 0.1 (Megatron-LM's default)"),
        (BASE.replace("--vocab-size 300", ""), "-- --vocab-size N"),
        (f"pretrain_bert.py {BASE}", "pretrain_bert.py"),
        (f"pretrain_t5.py {BASE}", "pretrain_t5.py"),
        (f"{BASE} --num-layer 3", "did you mean --num-layers?"),
        (f"{BASE} --bf16 false", "`false` after --bf16"),
        (f"{BASE} --log-interval 1 -swiglu", "did you mean --swiglu?"),
        (f"{BASE} --data-path a —swiglu", "—swiglu"),
        (f"{BASE} --no-position-embedding", "the model learns a table"),
        (f"{BASE} --disable-bias-linear", "with LayerNorm"),
        (f"{BASE} {LLAMA} --add-qkv-bias", "--add-qkv-bias"),
        (f"{BASE} {LLAMA} --rotary-percent 0.5", "--rotary-percent"),
        (f"{BASE} --reset-position-ids", "--reset-position-ids"),
        (f"{BASE} --position-embedding-type alibi", "alibi"),
        (f"{BASE} --optimizer sgd", "sgd"),
        (f"{BASE} --save a --load b", "--load b"),
        (f"{BASE} --decoupled-lr 2e-3 --min-lr 1e-4", "--decoupled-min-lr"),
        (f"{BASE} --num-experts 4", "with biases"),
        (f"{BASE} {MIXTURE} --moe-aux-loss-coeff 0.01", "aux_loss"),
        (f"{BASE} {MIXTURE} --moe-layer-freq 2", "layers 1, 3"),
        (f"{BASE} {MIXTURE} --moe-shared-expert-intermediate-size 300", "256 units"),
        (f"{BASE} {MIXTURE} --topk 1", "drops tokens"),
        *((f"{BASE} {row.names.split()[-1]}{' 2' * (row.kind is not bool)}", row.text) for row in REFUSED),
    ],
    ids=lambda text: text[-40:],
)
def test_other_maths_is_refused_unless_it_is_accepted(tmp_path, flags, named):
    with pytest.raises(UserError, match=f"(?s){re.escape(named)}.*--accept-differences"):
        migrated(tmp_path, flags)
    assert named in migrated(tmp_path, flags, accepts=True)[1].partition("Accepted differences:")[2]
    assert named in (tmp_path / "migrated.yaml").read_text().partition("# Differs:")[2]


def test_no_flag_passes_in_silence():
    """With a value that is not its default, each changes the config, is reported, or is an error."""
    base = f"{BASE} --no-bias-gelu-fusion --make-vocab-size-divisible-by 1".split()
    plain = migrate([], base)[0]
    values = {int: ["3"], float: ["0.25"], str: ["other"], list: ["other"], bool: []}
    lines = [
        [name, *values[row.kind]]
        for rows in TRANSLATED.values()
        for row in rows
        for name in row.names.split()
    ]
    lines += [[name.replace("*", "x").rstrip("=")] for names in NO_EFFECT.values() for name in names.split()]
    silent = []
    for line in lines:
        try:
            text, translation = migrate([], [*base, *line])
        except UserError:
            continue
        if text == plain and line[0] not in "".join(translation.report()) and line[0] not in base:
            silent.append(line[0])
    assert not silent


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (SMALL, "--train-iters or --train-samples is required"),
        (BASE.replace("--mock-data", ""), "--data-path is required"),
        (f"{BASE} --num-layers 2.5", "--num-layers must be a whole number from 0 up, not '2.5'"),
        (f"{BASE} --lr nan", "--lr must be a number"),
        (f"{BASE} --lr", "--lr has no value"),
        (
            f"{BASE} --num-attention-heads 5",
            "no valid config: model.hidden=96 must be a multiple of model.heads=5",
        ),
        (f"{BASE} --micro-batch-size 3", "no valid config: train.global_batch=8 must be a multiple"),
        (f"{BASE} --rampup-batch-size 2 4 100", "an increment that leads from it"),
        (f"{BASE} {MIXTURE} --moe-layer-freq exit()", "must be a number, or a list of 4"),
        (f"{BASE} {MIXTURE} --moe-layer-freq [1]*99999999999", "must be a number, or a list of 4"),
    ],
    ids=lambda text: text[-30:],
)
def test_mistakes(flags, message):
    with pytest.raises(UserError, match=re.escape(message)):
        migrate([], flags.split(), accepts=True)


def test_the_manuals_example_trains_at_its_rates(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = re.search(r"megadeep (migrate -- .*?) > ", PAGE.read_text().replace("\\\n", ""))[1]
    status, out, err = call(capsys, *command.split())
    assert status == 0 and "--use-flash-attn" in err
    Path("run.yaml").write_text(out)
    assert call(capsys, "train", "run.yaml", "train.stop_after=4", "data.valid_samples=4")[0] == 0
    assert column(Path("runs/run"), "lr") == pytest.approx([5e-4, 1e-3, 9e-4, 8e-4])


def test_train_and_plan_point_to_migrate(tmp_path, capsys):
    (script := tmp_path / "a.sh").write_text(f"torchrun pretrain_gpt.py {BASE}")
    (config := tmp_path / "ds_config.json").write_text('{"train_batch_size": 8}')
    for words in (["train", *BASE.split()], ["plan", *BASE.split()], ["train", script], ["train", config]):
        status, _, err = call(capsys, *words)
        assert status == 2 and "`megadeep migrate " in err


def test_the_manuals_tables_are_current():
    assert PAGE.read_text().endswith(reference())
