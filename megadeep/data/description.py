"""The lines about the data in a run's log."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

from megadeep.data.sampling.samples import TrainSamples, ValidationSamples
from megadeep.data.tasks.span import Span

_SOURCES_SHOWN = 32


def source_lines(
    train: TrainSamples, sources: Sequence[tuple[str, int]], read: Sequence[int]
) -> Iterator[str]:
    """`sources`: the name of each, and its number of shards. `read`: each shard's slots by the run's end."""
    order, shares = train.order, train.order.shares
    if len(sources) > _SOURCES_SHOWN:
        rest = sources[_SOURCES_SHOWN - 1 :]
        sources = [*sources[: -len(rest)], (f"{len(rest):,} more sources", sum(count for _, count in rest))]
    bounds = pairwise(accumulate((count for _, count in sources), initial=0))
    for (name, count), (start, stop) in zip(sources, bounds, strict=True):
        spans = train.spans[start:stop]
        epochs = sum(read[start:stop]) / (sum(order.sizes[start:stop]) * order.schedule.length)
        yield (
            f"{name if count > 1 else spans[0].corpus.name}: {_size(spans)}, "
            f"{float(sum(shares[start:stop])):.1%} of the samples, "
            f"{f'{epochs:,.2f}' if epochs >= 0.1 else f'{epochs:.2g}'} epochs{_notes(spans)}"
        )


def validation_line(valid: ValidationSamples, separate: bool) -> str:
    return (
        f"validation: {_size(valid.spans)}; an evaluation reads {len(valid):,} of their "
        f"{sum(valid.order.sizes):,} sequences{_notes(valid.spans) if separate else ''}"
    )


def _size(spans: Sequence[Span]) -> str:
    shards = f" in {len(spans):,} shards" if len(spans) > 1 else ""
    return f"{sum(map(len, spans)):,} {spans[0].corpus.unit}{shards}"


def _notes(spans: Sequence[Span]) -> str:
    noted = [span.corpus for span in spans if span.corpus.notes]
    if not noted:
        return ""
    where = f" (in {noted[0].name}, one of {len(noted):,} with notes)" if len(spans) > 1 else ""
    return "".join(f"; {note}" for note in noted[0].notes) + where
