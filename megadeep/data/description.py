"""The lines about the data in a run's log."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise, starmap

from megadeep.data.sampling.samples import TrainSamples, ValidationSamples
from megadeep.data.tasks.span import Span

_SOURCES_SHOWN = 32


def source_lines(
    train: TrainSamples, sources: Sequence[tuple[str, int]], read: Sequence[int]
) -> Iterator[str]:
    """Yields a log line for each source, given by its name and its number of shards.

    `read` is how many slots of each shard the run will have read by its end.
    """
    shares = train.order.shares
    if len(sources) > _SOURCES_SHOWN:
        rest = sources[_SOURCES_SHOWN - 1 :]
        sources = [*sources[: -len(rest)], (f"{len(rest):,} more sources", sum(count for _, count in rest))]
    for name, shards, epochs in _by_source(train, sources, read):
        spans = train.spans[shards]
        yield (
            f"{name if len(spans) > 1 else spans[0].corpus.name}: {_size(spans)}, "
            f"{float(sum(shares[shards])):.1%} of the samples, {shown_epochs(epochs)} epochs{_notes(spans)}"
        )


def epochs_by_source(
    train: TrainSamples, sources: Sequence[tuple[str, int]], read: Sequence[int]
) -> dict[str, float]:
    return {name: epochs for name, _, epochs in _by_source(train, sources, read)}


def shown_epochs(epochs: float) -> str:
    return f"{epochs:,.2f}" if epochs >= 0.1 else f"{epochs:.2g}"


def _by_source(
    train: TrainSamples, sources: Sequence[tuple[str, int]], read: Sequence[int]
) -> Iterator[tuple[str, slice, float]]:
    bounds = pairwise(accumulate((count for _, count in sources), initial=0))
    for (name, _), shards in zip(sources, starmap(slice, bounds), strict=True):
        yield name, shards, sum(read[shards]) / (sum(train.order.sizes[shards]) * train.order.schedule.length)


def validation_line(title: str, valid: ValidationSamples, separate: bool) -> str:
    return (
        f"{title}: {_size(valid.spans)}; an evaluation reads {len(valid):,} of their "
        f"{_counted(sum(valid.order.sizes), 'sequences')}{_notes(valid.spans) if separate else ''}"
    )


def _size(spans: Sequence[Span]) -> str:
    shards = f" in {len(spans):,} shards" if len(spans) > 1 else ""
    by_unit = Counter[str]()
    for span in spans:
        by_unit[span.corpus.unit] += len(span)
    return " and ".join(_counted(count, unit) for unit, count in by_unit.items()) + shards


def _counted(count: int, plural: str) -> str:
    return f"{count:,} {plural.removesuffix('s') if count == 1 else plural}"


def _notes(spans: Sequence[Span]) -> str:
    noted = [span.corpus for span in spans if span.corpus.notes]
    if not noted:
        return ""
    where = f" (in {noted[0].name}, one of {len(noted):,} with notes)" if len(spans) > 1 else ""
    return "".join(f"; {note}" for note in noted[0].notes) + where
