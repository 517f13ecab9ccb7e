"""What `mfu` and `tokens_per_second` count."""

import re
from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import megadeep
from megadeep.config.model import ModelConfig
from megadeep.model.flops import TrainingFlops
from megadeep.model.spec import ModelSpec, VocabularySpec
from megadeep.model.stage import Inputs
from megadeep.model.transformer import Transformer
from megadeep.train.batches import as_tensors
from tests.gpu.support import BF16, BRIEF, GPU, standin_only
from tests.model.reference import Reference
from tests.runs import layout, train

END, PAD, IGNORED = 8, 9, -100
SHAPE = {"layers": 2, "hidden": 12, "heads": 4, "kv_heads": 2, "head_dim": 6, "activation": "swiglu"}
APART = {"attend_across_documents": False}


def counted_by_torch(spec, documents, sources=None):
    """The reference's multiplications on each document alone, three times over for the backward pass."""
    config, flops = spec.config.model_copy(update={"attend_across_documents": True}), 0
    reference = Reference(config, Transformer(spec).named_weights(), END, PAD)
    for length, source in zip(documents, sources or [0] * len(documents), strict=True):
        ids = torch.ones(1, max(length, source), dtype=torch.long)
        with FlopCounterMode(display=False) as counter:
            reference.logits(ids[:, :length], ids[:, :source] if source else None)
        # It computes both halves of the causal scores, and of their product with the values.
        upper_half = 2 * length**2 * config.attention_width * config.layers * (config.arch != "encoder")
        flops += counter.get_total_flops() - upper_half
    return 3 * flops


@pytest.mark.parametrize(
    ("keys", "rows", "documents"),
    [
        ({}, [[1, 1, END, 1, 1, 1], [1] * 6], [6, 6]),
        (APART, [[1, 1, END, 1, 1, END], [1] * 6], [2, 3, 1, 6]),
        ({"arch": "encoder"}, [[1, 1, END, 1, PAD, PAD], [1] * 6], [4, 6]),
        (APART | {"arch": "encoder"}, [[1, 1, END, 1, PAD, PAD], [END, 1, 1, 1, 1, 1]], [3, 1, 1, 5]),
    ],
)
def test_only_scores_within_a_document_count(keys, rows, documents):
    spec, tokens = (
        ModelSpec(ModelConfig(**SHAPE, **keys), VocabularySpec(10, END, PAD), 6),
        torch.tensor(rows),
    )
    batches = [(Inputs(row), row) for row in tokens.split(1)]
    assert TrainingFlops(spec).of(batches) == counted_by_torch(spec, documents)


def test_packed_examples_count_with_their_prompts_and_without_padding():
    spec = ModelSpec(ModelConfig(**SHAPE), VocabularySpec(10, END), 7).for_examples()
    tokens = torch.tensor([[~1, END, 1, ~1, 1, 0, 0], [1, 1, END, 1, 1, 1, 1]])  # The second row is text.
    targets = torch.tensor([[IGNORED, IGNORED, END, IGNORED, END, IGNORED, IGNORED], [1] * 7])
    assert TrainingFlops(spec).of([(Inputs(tokens), targets)]) == counted_by_torch(spec, [3, 2, 7])


def test_pairs_count_without_padding():
    spec = ModelSpec(
        ModelConfig(**SHAPE, arch="encoder-decoder", encoder_layers=3), VocabularySpec(10, END, PAD), 5
    )
    source = torch.tensor([[1, 1, 1, 1, PAD], [1, PAD, PAD, PAD, PAD]])
    tokens = torch.tensor([[1, 1, PAD, PAD, PAD], [1] * 5])
    batch = Inputs(tokens, source), tokens.where(tokens != PAD, IGNORED)
    assert TrainingFlops(spec).of([batch]) == counted_by_torch(spec, [2, 5], sources=[4, 1])


@pytest.mark.parametrize("keys", [{}, APART])
def test_a_frozen_matrix_saves_one_of_its_three_products(keys):
    spec, tokens = (
        ModelSpec(ModelConfig(**SHAPE, **keys), VocabularySpec(10, END), 6),
        torch.ones(2, 6).long(),
    )
    frozen = replace(spec, freeze=("embed.*", "*.positions.*", "*.layers.1.attn.q.*"))
    whole, less = (TrainingFlops(each).of([(Inputs(tokens), tokens)]) for each in (spec, frozen))
    assert whole - less == 12 * 2 * spec.config.hidden * (10 + spec.config.attention_width)


class Recount(megadeep.Callback):
    def on_step(self, trainer, metrics):
        first, spec = metrics["first_sample"], trainer.model.spec
        batch = trainer.samples(range(first, first + trainer.config.train.global_batch))
        metrics["flops"] = TrainingFlops(spec).of([as_tensors(batch, None)])


@standin_only
@pytest.mark.slow
def test_mfu_counts_the_whole_batch_on_any_layout(tmp_path):
    text = tmp_path / "uneven.jsonl"
    text.write_text("".join(f'{{"text": "{"a" * (1 + n * n % 23)}"}}\n' for n in range(500)))
    packed = {"data.train": text, "model.attend_across_documents": False}
    run = train(tmp_path / "run", BRIEF, GPU, BF16, packed, layout(2, 2, 2), callbacks=[Recount()])
    logged = zip(run.column("mfu"), run.column("step_seconds"), strict=True)
    assert [mfu * seconds * 8 * 989e12 for mfu, seconds in logged] == pytest.approx(
        run.column("flops"), rel=1e-9
    )
    assert len(set(run.column("flops"))) > 1


def test_tokens_per_second_counts_the_tokens_without_a_loss_too(tmp_path):
    run = train(tmp_path, {"model.arch": "encoder", "model.layers": 1, "train.steps": 1})
    (speed,), (seconds,) = run.column("tokens_per_second"), run.column("step_seconds")
    assert run.column("tokens")[0] < 12 * 16 == pytest.approx(speed * seconds)
    assert re.search(r"([\d,]+) tokens/s", run.output)[1] == f"{speed:,.0f}"
