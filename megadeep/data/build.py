"""Opens the data that the `data` section names, as a run's training and validation samples."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from glob import glob
from itertools import accumulate
from typing import Any

from megadeep.config.data import BUILTIN_PREFIX, BYTE_TOKENIZER, DataConfig
from megadeep.data.batch import Padding
from megadeep.data.corpus import Corpus
from megadeep.data.description import epochs_by_source, source_lines, validation_line
from megadeep.data.indexed.array import FileArray
from megadeep.data.resuming.continuing import continued_schedule
from megadeep.data.sampling.order import Ranges
from megadeep.data.sampling.outlook import Outlook
from megadeep.data.sampling.samples import TrainSamples, ValidationSamples
from megadeep.data.sampling.schedule import DataSchedule, new_position, pool_shares
from megadeep.data.separation import check_separate
from megadeep.data.shards import find_shards
from megadeep.data.sources import open_sources
from megadeep.data.tasks.examples import ExamplePacking
from megadeep.data.tasks.hops import Hops, hops_vocabulary
from megadeep.data.tasks.items import Items
from megadeep.data.tasks.masking import Masking
from megadeep.data.tasks.packing import Packing
from megadeep.data.tasks.pairs import Pairing
from megadeep.data.tasks.span import Span, Task
from megadeep.data.tokenizer.core import ByteTokenizer, Tokenizer, TokenizerRecord
from megadeep.data.tokenizer.loading import load_tokenizer
from megadeep.data.user_dataset import NAME, Dataset, open_dataset
from megadeep.data.validation import source_cap, source_names
from megadeep.data.vocabulary import Vocabulary, choose_vocabulary, trained_vocabulary
from megadeep.errors import UserError, blaming
from megadeep.rules import Arch
from megadeep.text import printable


@dataclass(frozen=True)
class _Opened:
    """The parts of a run's data that do not depend on how far the run has read."""

    config: DataConfig
    sources: list[tuple[str, int]]
    """Each source's name and number of shards."""
    tasks: list[Task]
    separate: list[Span]
    """The shards of the validation data that data.valid names by path."""
    valid_parts: list[tuple[str, int, int | None]]
    """The name, number of shards and limit on samples of each validation set, and then of each source."""
    fresh: DataSchedule
    """The schedule of a new run, which has read nothing."""
    vocabulary: Vocabulary


class Data:
    """A run's training and validation samples, by number."""

    def __init__(self, opened: _Opened, schedule: DataSchedule) -> None:
        self._opened, self.vocabulary = opened, opened.vocabulary
        padding = _padding(opened.config, opened.vocabulary, opened.tasks)
        self.train = TrainSamples(opened.tasks, schedule, padding)
        ends = [Span(span.task, span.stop, span.task.slots) for span in self.train.spans]
        spans = opened.separate + (ends if opened.config.valid_share else [])
        self.valid = ValidationSamples(spans, padding, opened.config.valid_samples)
        starts = accumulate((shards for _, shards, _ in opened.valid_parts), initial=0)
        self.valid_by_name = {
            name: part
            for (name, shards, cap), start in zip(opened.valid_parts, starts, strict=False)
            if name and len(part := self.valid.part(start, start + shards, cap))
        }
        self.notices: list[str] = []
        """What to tell the user before training."""
        self.repeats: list[str] = []
        """Those of the notices that say that a new data.seq_len repeats text."""
        self.changed = False
        """Whether the content or the blend differs from that of the checkpoint given to `continued`."""

    @property
    def vocab_size(self) -> int:
        return self.vocabulary.size

    @property
    def tokenizer(self) -> TokenizerRecord:
        return self.vocabulary.tokenizer

    @property
    def tasks(self) -> list[Task]:
        """One for each training shard."""
        return self._opened.tasks

    @property
    def has_examples(self) -> bool:
        """Whether a model must keep fine-tuning examples apart, in training or in validation."""
        return isinstance(self._opened.tasks[0], ExamplePacking) or self.valid.has_examples

    @property
    def idle_settings(self) -> dict[str, str]:
        """Maps each `data` key that is set but has no effect to the kind of file that it would apply to."""
        config = self._opened.config
        corpora = [task.corpus for task in (*self.tasks, *(span.task for span in self._opened.separate))]
        files = [corpus for corpus in corpora if corpus.files and not corpus.name.startswith(BUILTIN_PREFIX)]
        idle = {}
        if all(isinstance(corpus.tokens, FileArray) for corpus in files):
            idle = dict.fromkeys(("key", "pair_keys", "format", "encoding"), "a file that is not prepared")
        if not any(isinstance(corpus.tokens, FileArray) for corpus in files):
            idle["token_dtype"] = "a file of token ids"
        fields = DataConfig.model_fields
        return {
            f"data.{key}": kind for key, kind in idle.items() if getattr(config, key) != fields[key].default
        }

    @cached_property
    def identity(self) -> dict[str, Any]:
        """The JSON that a checkpoint stores so that a resume can find its place. It holds no path."""

        def sized(span: Span) -> dict[str, Any]:
            return {"fingerprint": span.corpus.content.fingerprint, span.corpus.unit: len(span)}

        shares = zip(self.train.spans, self.train.order.shares, strict=True)
        return {
            "train": [sized(span) | {"share": float(share)} for span, share in shares],
            "valid": [sized(span) for span in self.valid.spans],
            "order": self.train.order.schedule.to_json(),
        }

    def planned_for(self, outlook: Outlook | None) -> "Data":
        """Returns this unread data, laid out for the later phases.

        None stands for a run that is never laid out, whatever its phases are.
        """
        if outlook and not isinstance(self.tasks[0], Packing):  # Only running text can be cut anywhere.
            return self
        fresh = replace(self._opened.fresh, outlook=outlook)
        return self if fresh == self._opened.fresh else Data(replace(self._opened, fresh=fresh), fresh)

    def continued(self, saved_data: dict[str, Any], position: int, skipped: Ranges = ()) -> "Data":
        """Returns this data, resumed from a checkpoint's `identity` and its count of samples.

        `skipped` are the sample numbers that rollbacks have skipped, which do not count towards epochs.
        """
        opened = self._opened
        if "items" in saved_data["train"][0] and not isinstance(opened.tasks[0], Items):
            raise UserError(
                "the run trained on a dataset object, and this start has none: go on with "
                "megadeep.Trainer(config, dataset=...), or take only its weights with train.init_from"
            )
        saved = DataSchedule.from_json(saved_data["order"])
        described = zip(opened.separate, self.identity["valid"], strict=False)
        separate = [span.task for span, shard in described if shard not in saved_data["valid"]]
        found = continued_schedule(saved, position, skipped, opened.fresh, opened.tasks, separate)
        data, notices = Data(opened, found.schedule), [*found.notices, *found.repeats]
        data.changed = any(saved_data[part] != data.identity[part] for part in ("train", "valid"))
        was, now = (
            {frozenset(span.items()) for span in each["valid"]} for each in (saved_data, data.identity)
        )
        if was and now and was != now:
            notices.append("the validation data has changed, so its losses do not continue the earlier ones")
        data.notices = [printable(notice) for notice in notices]
        data.repeats = [printable(notice) for notice in found.repeats]
        return data

    def describe(self, samples: int, skipped: Ranges = ()) -> list[str]:
        """Lines for the log of a run whose count of samples ends at `samples`, `skipped` ones included."""
        read = self.train.order.slots_read(samples, skipped)
        lines, opened = list(source_lines(self.train, self._opened.sources, read)), self._opened
        if self.valid.spans:
            lines.append(validation_line("validation", self.valid, "" in opened.config.valid_sets))
        for name in filter(None, opened.config.valid_sets):
            lines.append(validation_line(f"validation/{name}", self.valid_by_name[name], separate=True))
        return [printable(line) for line in (*lines, self.vocabulary.describe())]

    def epochs(self, samples: int) -> dict[str, float]:
        """Returns how many epochs of each source the run has read after `samples` samples."""
        return epochs_by_source(self.train, self._opened.sources, self.train.order.slots_read(samples))


def open_data(
    config: DataConfig,
    seed: int,
    vocab_size: int | None,
    arch: Arch = "decoder",
    tokenizer: Tokenizer | None = None,
    dataset: Dataset | None = None,
) -> Data:
    """Opens the data of a new run. It writes nothing, so every rank can call it.

    If `vocab_size` is None, it comes from the tokenizer or the data. `tokenizer` replaces data.tokenizer,
    whose file may be gone, and `dataset` replaces data.train.
    """
    if config.is_hops and dataset is None:
        return _open_hops(config, seed, hops_vocabulary(vocab_size, arch))
    pairs = arch == "encoder-decoder"
    if pairs and dataset is not None:
        raise UserError("model.arch=encoder-decoder trains on sentence pairs, not on a dataset object")
    with blaming("data.tokenizer"):
        tokenizer = tokenizer or load_tokenizer(config.tokenizer)
    listed = config.sources if dataset is None else ()
    share, locations = config.valid_share, [("data.train", source.path) for source in listed]
    for name, path in config.valid_sets.items():
        locations.append((f"data.valid.sets.{name}" if name else "data.valid", path))
    sources = open_sources(locations, config, tokenizer, pairs=pairs)
    sources, sets = sources[: len(listed)], sources[len(listed) :]
    separate = [corpus for each in sets for corpus in each]
    if dataset is not None:
        sources = [[open_dataset(dataset, config.seq_len)]]
    corpora = [corpus for source in sources for corpus in source]
    check_separate(corpora, separate, share)
    vocabulary = choose_vocabulary(corpora + separate, tokenizer, vocab_size, arch)

    with blaming("data.train"):
        tasks = _tasks(corpora, config, vocabulary, arch)
        _refuse_mixed(corpora)
        shards = tuple(new_position(task, task.cut(share), share) for task in tasks)
    with blaming("data.valid"):
        valid_spans = [_whole(task) for task in _tasks(separate, config, vocabulary, arch)]
    counts = [len(source) for source in sources]
    pools = pool_shares([source.weight for source in listed], counts)
    fresh = DataSchedule(0, seed, tasks[0].length, tasks[0].overlap, pools, shards, outlook=Outlook())
    names = [str(source.path) for source in listed] or [NAME]
    parts = [
        (name, len(each), config.valid_samples) for name, each in zip(config.valid_sets, sets, strict=True)
    ]
    if listed:
        cap = source_cap(config, listed)
        parts += [(name, count, cap) for name, count in zip(source_names(config), counts, strict=True)]
    sized = list(zip(names, counts, strict=True))
    return Data(_Opened(config, sized, tasks, valid_spans, parts, fresh, vocabulary), fresh)


def _open_hops(config: DataConfig, seed: int, vocabulary: Vocabulary) -> Data:
    task, share = Hops(config.seq_len), config.valid_share
    position = new_position(task, task.cut(share), share)
    fresh = DataSchedule(
        0, seed, task.length, task.overlap, pool_shares([None], [1]), (position,), outlook=Outlook()
    )
    return Data(_Opened(config, [(task.corpus.name, 1)], [task], [], [], fresh, vocabulary), fresh)


def open_whole(
    config: DataConfig, tokenizer: Tokenizer | None, vocab_size: int, arch: Arch
) -> ValidationSamples:
    """Opens all of data.train to evaluate a trained model on. `tokenizer` is None if it is unknown."""
    if config.is_hops:  # Its training sequences are too many, so it gives all that it holds out.
        held_out = config.model_copy(update={"valid": 1.0, "valid_samples": None})
        return open_data(held_out, 0, vocab_size, arch).valid
    corpora = _train_corpora(config, tokenizer or ByteTokenizer(), arch)
    vocabulary = trained_vocabulary(tokenizer, vocab_size, arch, corpora)
    tasks = _tasks(corpora, config, vocabulary, arch)
    return ValidationSamples([_whole(task) for task in tasks], _padding(config, vocabulary, tasks), None)


def vocabulary_unread(config: DataConfig, arch: Arch) -> Vocabulary | None:
    """Finds the run's vocabulary without tokenising any text. Returns None if that needs missing files."""
    if config.is_hops:
        return hops_vocabulary(None, arch)
    tokenizer = load_tokenizer(config.tokenizer)
    if config.tokenizer != BYTE_TOKENIZER:
        return trained_vocabulary(tokenizer, None, arch)
    paths = [source.path for source in config.sources]
    if all(find_shards(path, config.token_dtype is not None) for path in paths):
        return choose_vocabulary(_train_corpora(config, tokenizer, arch), tokenizer, None, arch)
    files = [path if isinstance(path, str) else path.source for path in paths]
    at_hand = any(file.startswith(BUILTIN_PREFIX) or os.path.exists(file) or glob(file) for file in files)
    return trained_vocabulary(tokenizer, None, arch) if at_hand else None


def _train_corpora(config: DataConfig, tokenizer: Tokenizer, arch: Arch) -> list[Corpus]:
    locations = [("data.train", source.path) for source in config.sources]
    sources = open_sources(locations, config, tokenizer, pairs=arch == "encoder-decoder")
    return [corpus for source in sources for corpus in source]


def _tasks(corpora: Sequence[Corpus], config: DataConfig, vocabulary: Vocabulary, arch: Arch) -> list[Task]:
    ids = vocabulary.text_ids
    if arch == "encoder-decoder":
        return [Pairing(corpus, config.seq_len, ids) for corpus in corpora]
    masking = Masking(config.mask_rate, vocabulary) if arch == "encoder" else None

    def task(corpus: Corpus) -> Task:
        if corpus.item_length:
            return Items(corpus, ids, masking)
        if corpus.example_lengths is None:
            return Packing(corpus, config.seq_len, ids, masking)
        if masking:
            raise UserError(f"{corpus.name} holds fine-tuning examples, which only a decoder trains on")
        return ExamplePacking(corpus, config.seq_len, ids)

    return list(map(task, corpora))


def _refuse_mixed(corpora: Sequence[Corpus]) -> None:
    if len(kinds := {corpus.example_lengths is None: corpus.name for corpus in corpora}) > 1:
        raise UserError(
            f"{kinds[False]} holds fine-tuning examples, and {kinds[True]} running text; "
            "they cannot be blended, so give each a phase"
        )


def _whole(task: Task) -> Span:
    if task.slots <= task.overlap:
        raise UserError(f"{task.corpus.name} is too short: it has one token, so nothing to predict")
    return Span(task, 0, task.slots)


def _padding(config: DataConfig, vocabulary: Vocabulary, tasks: Sequence[Task]) -> Padding:
    # A decoder has no pad id and needs none: it never looks ahead, so any id will do.
    return Padding(config.seq_len, vocabulary.pad_id or 0, has_source=isinstance(tasks[0], Pairing))
