"""From the `data` section to the samples of a run."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from megadeep.config.data import DataConfig
from megadeep.data.blend import Blend
from megadeep.data.corpus import Corpus, open_corpus
from megadeep.data.packed import HeldOutSamples, Span, TrainSamples
from megadeep.data.tokenizer import Tokenizer, TokenizerRecord
from megadeep.data.tokenizer_files import load_tokenizer
from megadeep.data.vocabulary import Vocabulary, choose_vocabulary
from megadeep.errors import UserError
from megadeep.text import printable

_TOKENS_FOR_ONE_TARGET = 2


@dataclass(frozen=True)
class Data:
    train: TrainSamples
    valid: HeldOutSamples
    vocabulary: Vocabulary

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
                {"fingerprint": span.corpus.fingerprint, "tokens": len(span), "share": float(share)}
                for span, share in zip(self.train.spans, shares, strict=True)
            ],
            "valid": [
                {"fingerprint": span.corpus.fingerprint, "tokens": len(span)} for span in self.valid.spans
            ],
        }

    def describe(self, samples: int) -> list[str]:
        """Lines for the log of a run that takes `samples` training samples."""
        order = self.train.order
        sources = zip(
            self.train.spans, order.blend.shares, order.blend.counts(samples), order.sizes, strict=True
        )
        lines = [
            f"{span.corpus.name}: {len(span):,} tokens, {float(share):.1%} of the samples, "
            f"{_epochs(taken / size)} epochs{''.join(f'; {note}' for note in span.corpus.notes)}"
            for span, share, taken, size in sources
        ]
        if self.valid.spans:
            lines.append(
                f"held out: {sum(map(len, self.valid.spans)):,} tokens; an evaluation reads "
                f"{len(self.valid):,} of their {sum(self.valid.order.sizes):,} sequences"
            )
        lines.append(
            f"tokenizer: {self.tokenizer.name}; {self.vocab_size:,} ids, from {self.vocabulary.origin}"
        )
        return [printable(line) for line in lines]


def open_data(config: DataConfig, seed: int, vocab_size: int | None) -> Data:
    """Writes nothing, so every rank calls it. `vocab_size` None: from the tokenizer or the data."""
    with _blaming("data.tokenizer"):
        tokenizer = load_tokenizer(config.tokenizer)
    corpora = [_open("data.train", source.path, tokenizer) for source in config.sources]
    separate = [_open("data.valid", config.valid, tokenizer)] if isinstance(config.valid, str) else []
    _check_no_overlap(corpora, separate)
    vocabulary = choose_vocabulary(corpora + separate, tokenizer.record, vocab_size)

    held_out_share = 0.0 if isinstance(config.valid, str) else config.valid
    train_spans = [
        Span(corpus, 0, _training_tokens(corpus, held_out_share, config.seq_len), vocabulary.size)
        for corpus in corpora
    ]
    sizes = [(len(span) - 1) // config.seq_len for span in train_spans]
    blend = Blend([source.weight or size for source, size in zip(config.sources, sizes, strict=True)])

    if held_out_share:
        valid_spans = [
            Span(span.corpus, span.stop, len(span.corpus.tokens), vocabulary.size) for span in train_spans
        ]
        valid_shares = blend.shares
    else:
        valid_spans = [_whole_held_out(corpus, vocabulary.size) for corpus in separate]
        valid_shares = [Fraction(1) for _ in separate]
    return Data(
        train=TrainSamples(train_spans, blend, config.seq_len, seed),
        valid=HeldOutSamples(valid_spans, valid_shares, config.seq_len, config.valid_samples),
        vocabulary=vocabulary,
    )


@contextmanager
def _blaming(key: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{key}: {error}") from None


def _open(key: str, path: str, tokenizer: Tokenizer) -> Corpus:
    with _blaming(key):
        return open_corpus(path, tokenizer)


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


def _training_tokens(corpus: Corpus, held_out_share: float, seq_len: int) -> int:
    total = len(corpus.tokens)
    held_out = math.ceil(total * Fraction(str(held_out_share)))
    if held_out:
        held_out = min(total, max(held_out, _TOKENS_FOR_ONE_TARGET))
    if total - held_out <= seq_len:
        after = f", {total - held_out:,} after data.valid={held_out_share} is held out" if held_out else ""
        raise UserError(
            f"data.train: {corpus.name} is too short: it has {total:,} tokens{after}, "
            f"and one sequence of data.seq_len={seq_len} needs {seq_len + 1:,}"
        )
    return total - held_out


def _whole_held_out(corpus: Corpus, vocab_size: int) -> Span:
    if len(corpus.tokens) < _TOKENS_FOR_ONE_TARGET:
        raise UserError(f"data.valid: {corpus.name} is too short: it has one token, so nothing to predict")
    return Span(corpus, 0, len(corpus.tokens), vocab_size)


def _epochs(count: float) -> str:
    return f"{count:,.2f}" if count >= 0.1 else f"{count:.2g}"
