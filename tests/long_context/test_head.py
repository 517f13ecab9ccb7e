"""The head and the loss work through the tokens in chunks, and that changes nothing."""

import random
from unittest import mock

import pytest

from megadeep.description import ends
from megadeep.parallel.vocabulary import VocabularyTable
from tests.engine.comparison import assert_same_run
from tests.engine.test_random_configs import LAYERS
from tests.gpu.support import BF16, GPU, Counted
from tests.long_context.support import SHORT, split
from tests.runs import lines, train

MOST_LOGITS = 2500  # a few tokens' worth


class SmallChunks(Counted):
    """Lowers the limit on each rank before the engine is built, and fails if any logits exceed it."""

    def __setstate__(self, state):
        vars(self).update(state)
        mock.patch.multiple(ends, _MOST_CPU_LOGITS=MOST_LOGITS, _MOST_GPU_LOGITS=MOST_LOGITS).start()
        compute = VocabularyTable._padded_logits

        def checked(table, x):
            logits = compute(table, x)
            assert logits.numel() <= MOST_LOGITS
            return logits

        VocabularyTable._padded_logits = checked

    def before_step(self, trainer):
        if self.kinds:
            super().before_step(trainer)

    def on_step(self, trainer, metrics):
        if self.kinds:
            super().on_step(trainer, metrics)


OWN_LOSS = {"train.loss_class": LAYERS + "TokenWeighted", "model.options": {"ids": [32], "weight": 3}}


@pytest.mark.parametrize(
    ("layout", "change"),
    [
        ({}, {"train.label_smoothing": 0.1, "train.z_loss": 0.01}),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                (split(3, tensor=2, sequence=True), OWN_LOSS),
                (split(1, tensor=2, pipeline=2, schedule="zero-bubble"), {"model.tie_embeddings": False}),
                (split(2, pipeline=2, schedule="dualpipev"), {"train.freeze": ["embed.*"]}),
                (split(1, tensor=2, sequence=True), {"data.train": "builtin:hops", "data.seq_len": 200}),
                (split(1, tensor=2, sequence=True) | GPU, BF16 | {"data.seq_len": 22}),
            ]
        ),
    ],
)
def test_a_run_in_chunks_equals_one_with_whole_logits(tmp_path, layout, change):
    settings, on_gpu = SHORT | change | {"train.steps": 2}, "run.device" in layout
    run = train(tmp_path / "chunks", settings, layout, callbacks=[SmallChunks(*["connect"] * on_gpu)])
    whole = train(tmp_path / "whole", settings)
    assert_same_run(run, whole, change.get("train.precision", "fp32"))
    found, want = (lines(each.folder / "metrics.jsonl")[-1] for each in (run, whole))
    assert all(found[key] == want[key] for key in want if key.startswith("wrong/"))
    assert not found.get("connect")


@pytest.mark.parametrize("seed", range(20))
def test_the_chunks_cover_the_tokens_and_keep_within_the_limit(seed):
    pick = random.Random(seed).choice
    ranks, columns = pick([1, 2, 8]), pick([320, 16064, 128256])
    tokens = ranks * pick([1, 77, 4096, 131072, 1000003])
    chunks = ends.head_chunks(tokens, columns, ranks, on_gpu=True)
    assert sum(chunks) == tokens and not any(chunk % ranks for chunk in chunks)
    assert max(chunks) * columns <= 2**29 and (len(chunks) - 1) * 2**29 < 1.01 * tokens * columns
