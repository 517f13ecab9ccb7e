"""The layout and resume promises, for each family and option."""

import functools

import pytest

from megadeep.train.batches import Batches
from megadeep.train.inputs import checked_inputs
from tests.engine.comparison import assert_same_run
from tests.runs import ALL_MEMORY_OPTIONS, assert_same_bits, events, layout, small_config, train

SHORT = {"train.steps": 6, "train.micro_batch": 3}
DECODER = SHORT | {"model.layers": 3}
ENCODER = DECODER | {"model.arch": "encoder"}
PAIRS = SHORT | {
    "model.arch": "encoder-decoder",
    "model.encoder_layers": 3,
    "model.layers": 2,
    "data.train": "builtin:python-docs-pairs",
    "data.seq_len": 24,
}
ROPE, GROUPED, RMS = {"model.positions": "rope"}, {"model.kv_heads": 2}, {"model.norm": "rmsnorm"}
SWIGLU, RELU = {"model.activation": "swiglu", "model.ffn_hidden": 45}, {"model.activation": "relu"}
UNTIED, SHRUNK = {"model.tie_embeddings": False}, {"model.embedding_gradient": 0.1}
SMOOTHED, Z_LOSS = {"train.label_smoothing": 0.1}, {"train.z_loss": 0.01}
OVERRIDDEN, BF16 = {"model.alpha": 1.5, "model.beta": 0.5}, {"train.precision": "bf16"}
DOCUMENTS = {"model.attend_across_documents": False}
NO_BIAS, QK_NORM = {"model.bias": False}, {"model.qk_norm": True}


def rule(name):
    return {"model.residual": name}


# Each family meets each rule and each option, always on split layers and split stages.
CASES = {
    "decoder modern": DECODER | ROPE | GROUPED | SWIGLU | RMS | Z_LOSS | DOCUMENTS | QK_NORM | NO_BIAS,
    "decoder keel": DECODER
    | rule("keel")
    | RELU
    | UNTIED
    | SMOOTHED
    | SHRUNK
    | OVERRIDDEN
    | {"model.embed_norm": True},
    "decoder skip": DECODER | rule("deepnorm-skip") | ROPE | SWIGLU | RMS | SHRUNK | BF16 | QK_NORM,
    "encoder": ENCODER | GROUPED | RELU | Z_LOSS | SHRUNK | DOCUMENTS,
    "encoder skip": ENCODER | rule("deepnorm-skip") | ROPE | RMS | UNTIED | SMOOTHED | OVERRIDDEN,
    "encoder keel": ENCODER | rule("keel") | ROPE | GROUPED | SWIGLU | DOCUMENTS | BF16,
    "encoder pre-ln": ENCODER | rule("pre-ln") | RMS | RELU | UNTIED | Z_LOSS | DOCUMENTS,
    "encoder post-ln": ENCODER
    | rule("post-ln")
    | SWIGLU
    | SMOOTHED
    | SHRUNK
    | NO_BIAS
    | {"model.embed_norm": False},
    "pairs": PAIRS | GROUPED | SMOOTHED | BF16,
    "pairs skip": PAIRS | rule("deepnorm-skip") | GROUPED | SWIGLU | UNTIED | Z_LOSS | SMOOTHED | NO_BIAS,
    "pairs keel": PAIRS | rule("keel") | ROPE | RMS | SHRUNK | Z_LOSS,
    "pairs pre-ln": PAIRS | rule("pre-ln") | ROPE | GROUPED | SWIGLU | SHRUNK | SMOOTHED | QK_NORM,
    "pairs post-ln": PAIRS | rule("post-ln") | RELU | RMS | UNTIED | OVERRIDDEN,
}
WITH_MEMORY_OPTIONS = {"decoder modern", "encoder keel", "pairs", "pairs skip"}
CASES |= {name: CASES[name] | {"model.layers": 4} for name in ("decoder modern", "encoder keel")}


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    """So short that every sequence holds several ends."""
    path = tmp_path_factory.mktemp("documents") / "short.jsonl"
    path.write_text("".join(f'{{"text": "{"ab" * (n % 4)}{n * n}"}}\n' for n in range(2000)))
    return path


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_a_split_run_that_resumes_on_another_layout_matches_one_process(tmp_path, documents, name):
    settings = CASES[name] | ({"data.train": documents} if DOCUMENTS.items() <= CASES[name].items() else {})
    single = train(tmp_path / "one", settings)
    passes = ALL_MEMORY_OPTIONS if name in WITH_MEMORY_OPTIONS else {"train.micro_batch": 6}
    begun = train(tmp_path / "split", settings, layout(2, 2), {"train.stop_after": 3}, passes)
    resumed = train(tmp_path / "split", settings, layout(data=2))
    assert_same_bits(resumed.first, begun.last)
    assert_same_run(begun, single, settings.get("train.precision", "fp32"))  # Its folder holds all six steps.


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    return functools.cache(lambda name: train(tmp_path_factory.mktemp("one"), PAIRS, rule(name)))


@pytest.mark.parametrize("name", ["deepnorm", "deepnorm-skip"])
@pytest.mark.slow
def test_pairs_match_with_cuts_inside_the_encoder_at_the_boundary_and_inside_the_decoder(
    tmp_path, single, name
):
    split = train(tmp_path, PAIRS, rule(name), layout(pipeline=5))
    parts = [(part["stack"], part["layers"][0]) for part in events(tmp_path, "start")[0]["stages"]]
    assert parts == [("encoder", 0), ("encoder", 1), ("encoder", 2), ("decoder", 0), ("decoder", 1)]
    assert_same_run(split, single(name))


@pytest.mark.slow
def test_pairs_match_where_a_stage_holds_both_stacks(tmp_path):
    settings = PAIRS | {"model.encoder_layers": 1, "model.layers": 3}
    split = train(tmp_path / "split", settings, layout(pipeline=2, data=2))
    assert [part["stage"] for part in events(split.folder, "start")[0]["stages"]] == [0, 0, 1]
    assert_same_run(split, train(tmp_path / "one", settings))


def test_the_pairs_compared_fall_unevenly_on_micro_batches(tmp_path):
    config = small_config(tmp_path, PAIRS)
    batches = Batches(checked_inputs(config, None)[1], config.train, config.run.seed, 0, 1)
    counts = [int((targets >= 0).sum()) for _, targets in batches.for_step(1, 0)]
    assert max(counts) >= 1.3 * min(counts)


@pytest.mark.parametrize("family", [ENCODER, PAIRS], ids=["encoder", "pairs"])
@pytest.mark.slow
def test_a_resume_on_the_same_layout_is_bit_equal(tmp_path, family):
    train(tmp_path / "broken", family, layout(pipeline=2), {"train.stop_after": 3})
    resumed, unbroken = (
        train(tmp_path / name, family, layout(pipeline=2)) for name in ("broken", "unbroken")
    )
    assert_same_bits(resumed.last, unbroken.last)
