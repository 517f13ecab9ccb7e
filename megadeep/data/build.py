"""From the `data` section to the samples of a run."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from fractions import Fraction
from glob import glob
from typing import Any

from megadeep.config.data import BUILTIN_PREFIX, BYTE_TOKENIZER, DataConfig, Location
from megadeep.data.batch import Padding
from megadeep.data.corpus import Corpus, open_corpus
from megadeep.data.indexed.files import DatasetFiles, is_dataset
from megadeep.data.indexed.meta import read_meta
from megadeep.data.indexed.reader import IndexedDataset
from megadeep.data.sampling.blend import Blend
from megadeep.data.sampling.samples import TrainSamples, ValidationSamples
from megadeep.data.tasks.items import Items
from megadeep.data.tasks.masking import Masking
from megadeep.data.tasks.packing import Packing
from megadeep.data.tasks.pairs import Pairing
from megadeep.data.tasks.span import Span, Task
from megadeep.data.tokenizer.core import ByteTokenizer, Tokenizer, TokenizerRecord
from megadeep.data.tokenizer.loading import load_tokenizer
from megadeep.data.user_dataset import Dataset, open_dataset
from megadeep.data.vocabulary import Vocabulary, choose_vocabulary, trained_vocabulary
from megadeep.errors import UserError
from megadeep.rules import Arch
from megadeep.text import printable


@dataclass(frozen=True)
class Data:
    train: TrainSamples
    valid: ValidationSamples
    vocabulary: Vocabulary
    notices: list[str] = field(default_factory=list)
    """What to tell the user before training."""
    changed: bool = False
    """Whether the data differs from that of the checkpoint given to `continued`."""

    def continued(self, saved_data: dict[str, Any], saved_config: dict[str, Any], position: int) -> "Data":
        """This data, going on from a checkpoint with that `identity`, config and count of samples."""
        if "items" in saved_data["train"][0] and not self.train.spans[0].corpus.item_length:
            raise UserError(
                "the run trained on a dataset object, and this start has none: go on with "
                "megadeep.Trainer(config, dataset=...), or take only its weights with train.init_from"
            )
        changed = saved_data != self.identity
        notices = [f"the data has changed; going on from sample {position:,} of its order"] if changed else []
        return replace(self, notices=notices, changed=changed)

    @property
    def vocab_size(self) -> int:
        return self.vocabulary.size

    @property
    def tokenizer(self) -> TokenizerRecord:
        return self.vocabulary.tokenizer

    @property
    def identity(self) -> dict[str, Any]:
        """JSON that changes when the content or the blend does, and not when a file moves."""
        shares = self.train.order.blend.shares
        return {
            "train": [
                {"fingerprint": span.corpus.fingerprint, span.corpus.unit: len(span), "share": float(share)}
                for span, share in zip(self.train.spans, shares, strict=True)
            ],
            "valid": [
                {"fingerprint": span.corpus.fingerprint, span.corpus.unit: len(span)}
                for span in self.valid.spans
            ],
        }

    def describe(self, samples: int) -> list[str]:
        """Lines for the log of a run that takes `samples` training samples."""
        order = self.train.order
        sources = zip(
            self.train.spans, order.blend.shares, order.blend.counts(samples), order.sizes, strict=True
        )
        lines = [
            f"{span.corpus.name}: {len(span):,} {span.corpus.unit}, {float(share):.1%} of the samples, "
            f"{_epochs(taken / size)} epochs{_notes(span.corpus)}"
            for span, share, taken, size in sources
        ]
        if spans := self.valid.spans:
            trained_on = {span.corpus.name for span in self.train.spans}
            lines.append(
                f"held out: {sum(map(len, spans)):,} {spans[0].corpus.unit}; an evaluation reads "
                f"{len(self.valid):,} of their {sum(self.valid.order.sizes):,} sequences"
                + "".join(_notes(span.corpus) for span in spans if span.corpus.name not in trained_on)
            )
        lines.append(self.vocabulary.describe())
        return [printable(line) for line in lines]


def open_data(
    config: DataConfig,
    seed: int,
    vocab_size: int | None,
    arch: Arch = "decoder",
    tokenizer: Tokenizer | None = None,
    dataset: Dataset | None = None,
) -> Data:
    """Writes nothing, so every rank calls it. `vocab_size` None: from the tokenizer or the data.

    `tokenizer` stands in for data.tokenizer, whose file may be gone. `dataset` replaces data.train.
    """
    pairs = arch == "encoder-decoder"
    held_out_share, valid_paths = (
        (config.valid, []) if isinstance(config.valid, float) else (0.0, [config.valid])
    )
    with _blaming("data.tokenizer"):
        tokenizer = tokenizer or load_tokenizer(config.tokenizer)
    sources = config.sources if dataset is None else ()
    tokenizer = _with_prepared_end(tokenizer, [*(source.path for source in sources), *valid_paths])
    with _blaming("data.train"):
        corpora = [open_corpus(source.path, tokenizer, pairs=pairs) for source in sources]
    if dataset is not None:
        if pairs:
            raise UserError("model.arch=encoder-decoder trains on sentence pairs, not on a dataset object")
        corpora = [open_dataset(dataset, config.seq_len)]
    with _blaming("data.valid"):
        separate = [open_corpus(path, tokenizer, pairs=pairs) for path in valid_paths]
    _check_no_overlap(corpora, separate)
    vocabulary = choose_vocabulary(corpora + separate, tokenizer, vocab_size, arch)

    with _blaming("data.train"):
        tasks = _tasks(corpora, config, vocabulary, arch)
        train_spans = [Span(task, 0, task.cut(held_out_share)) for task in tasks]
    valid_spans = [Span(span.task, span.stop, span.task.slots) for span in train_spans]
    weights = [source.weight for source in sources] or [None]
    blend = Blend([weight or span.whole_rows for weight, span in zip(weights, train_spans, strict=True)])
    valid_shares = blend.shares
    if not held_out_share:
        with _blaming("data.valid"):
            valid_spans = [_whole(task) for task in _tasks(separate, config, vocabulary, arch)]
        valid_shares = [Fraction(1) for _ in separate]
    # A decoder has no pad id and needs none: it never looks ahead, so any id will do.
    padding = Padding(config.seq_len, vocabulary.pad_id or 0, has_source=pairs)
    return Data(
        train=TrainSamples(train_spans, blend, padding, seed),
        valid=ValidationSamples(valid_spans, valid_shares, padding, config.valid_samples),
        vocabulary=vocabulary,
    )


def open_whole(
    config: DataConfig, tokenizer: Tokenizer | None, vocab_size: int, arch: Arch
) -> ValidationSamples:
    """All of data.train, to score a trained model on. `tokenizer` is None if the model's is unknown."""
    pairs = arch == "encoder-decoder"
    corpora = [
        open_corpus(source.path, tokenizer or ByteTokenizer(), pairs=pairs) for source in config.sources
    ]
    vocabulary = trained_vocabulary(tokenizer, vocab_size, arch, corpora)
    spans = [_whole(task) for task in _tasks(corpora, config, vocabulary, arch)]
    padding = Padding(config.seq_len, vocabulary.pad_id or 0, has_source=pairs)
    return ValidationSamples(spans, [Fraction(1)] * len(spans), padding, None)


def vocabulary_unread(config: DataConfig, arch: Arch) -> Vocabulary | None:
    """The run's vocabulary, with no text tokenised. None if only data that is not at hand could tell."""
    tokenizer = load_tokenizer(config.tokenizer)
    paths = [source.path for source in config.sources]
    datasets = [path for path in paths if isinstance(path, str) and is_dataset(path)]
    if config.tokenizer == BYTE_TOKENIZER and len(datasets) == len(paths):
        corpora = [open_corpus(path, tokenizer, pairs=arch == "encoder-decoder") for path in datasets]
        return choose_vocabulary(corpora, tokenizer, None, arch)
    files = [path if isinstance(path, str) else path.source for path in paths]
    at_hand = any(file.startswith(BUILTIN_PREFIX) or os.path.exists(file) or glob(file) for file in files)
    return (
        trained_vocabulary(tokenizer, None, arch) if at_hand or config.tokenizer != BYTE_TOKENIZER else None
    )


def _with_prepared_end(tokenizer: Tokenizer, locations: Sequence[Location]) -> Tokenizer:
    """All documents of a run end alike, and `prepare` may have chosen another marker than the tokenizer's."""
    ends: dict[int | None, str] = {}
    for path in (path for path in locations if isinstance(path, str) and is_dataset(path)):
        meta = read_meta(IndexedDataset(DatasetFiles.named_by(path)))
        if meta and meta.tokenizer.fingerprint == tokenizer.record.fingerprint:
            ends[meta.tokenizer.end_id] = path
    if len(ends) > 1:
        found = " and ".join(f"id {end_id} in {path}" for end_id, path in ends.items())
        raise UserError(f"documents end with {found}; prepare them with the same --end-token")
    for end_id in ends:
        tokenizer.record = replace(tokenizer.record, end_id=end_id)
    return tokenizer


def _tasks(corpora: Sequence[Corpus], config: DataConfig, vocabulary: Vocabulary, arch: Arch) -> list[Task]:
    ids = vocabulary.text_ids
    if arch == "encoder-decoder":
        return [Pairing(corpus, config.seq_len, ids) for corpus in corpora]
    masking = Masking(config.mask_rate, vocabulary) if arch == "encoder" else None
    return [
        Items(corpus, ids, masking) if corpus.item_length else Packing(corpus, config.seq_len, ids, masking)
        for corpus in corpora
    ]


def _whole(task: Task) -> Span:
    if task.slots <= task.overlap:
        raise UserError(f"{task.corpus.name} is too short: it has one token, so nothing to predict")
    return Span(task, 0, task.slots)


@contextmanager
def _blaming(key: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{key}: {error}") from None


def _check_no_overlap(train: Sequence[Corpus], valid: Sequence[Corpus]) -> None:
    train_files: dict[str, str] = {}
    for corpus in train:
        if repeated := train_files.keys() & corpus.files.keys():
            raise UserError(f"data.train: {min(repeated)} is in two sources; list it once, with more weight")
        train_files |= corpus.files
    path_of_content = {content: path for path, content in train_files.items()}
    for corpus in valid:
        for path, content in corpus.files.items():
            if content in path_of_content:
                twin = "is also" if path in train_files else f"has the content of {path_of_content[content]}"
                raise UserError(f"data.valid: {path} {twin} in data.train; held-out data must be separate")
        for other in train:
            if corpus.origins & other.origins:
                raise UserError(
                    f"data.valid: {corpus.name} shares an input file with {other.name} in data.train; "
                    "held-out data must be separate"
                )


def _notes(corpus: Corpus) -> str:
    return "".join(f"; {note}" for note in corpus.notes)


def _epochs(count: float) -> str:
    return f"{count:,.2f}" if count >= 0.1 else f"{count:.2g}"
