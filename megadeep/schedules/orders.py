"""The order in which one pipeline rank runs its passes."""

from collections import deque
from collections.abc import Iterator
from itertools import count, pairwise
from typing import Literal, NamedTuple

# In a schedule that has "weights" passes, "backward" computes only the input's gradient.
Kind = Literal["forward", "backward", "weights"]


class Pass(NamedTuple):
    kind: Kind
    chunk: int  # which of the rank's stages, in the order in which a micro-batch visits them
    micro_batch: int


def interleaved(rank: int, ranks: int, chunks: int, micro_batches: int) -> list[Pass]:
    """Returns a rank's passes under 1F1B, where groups of micro-batches take the chunks in turn.

    With one chunk this is plain 1F1B. See arXiv 2104.04473.
    """
    # A group with fewer micro-batches than ranks would leave ranks idle, so a remainder joins other groups.
    groups = max(1, micro_batches // ranks) if chunks > 1 else micro_batches
    bounds = [-(-micro_batches * group // groups) for group in range(groups + 1)]
    visits = [
        (chunk, number) for span in pairwise(bounds) for chunk in range(chunks) for number in range(*span)
    ]
    forwards = [Pass("forward", chunk, number) for chunk, number in visits]
    backwards = [Pass("backward", chunks - 1 - chunk, number) for chunk, number in visits]
    warm_up = min(len(visits), (chunks - 1) * bounds[1] + _lead(chunks) * (ranks - 1 - rank))
    steady = [each for pair in zip(forwards[warm_up:], backwards, strict=False) for each in pair]
    return forwards[:warm_up] + steady + backwards[len(visits) - warm_up :]


def zero_bubble(rank: int, ranks: int, chunks: int, micro_batches: int) -> list[Pass]:
    """Returns `interleaved`'s order with the weights' gradients deferred to fill the end of the step.

    A later rank runs fewer forward passes ahead than the first rank, and defers that many more weight passes,
    so all ranks hold equally many micro-batches. See arXiv 2401.10241.
    """
    order, put_off = [], deque[Pass]()
    for each in interleaved(rank, ranks, chunks, micro_batches):
        order.append(each)
        if each.kind == "backward":
            put_off.append(each._replace(kind="weights"))
            if len(put_off) > _lead(chunks) * rank:
                order.append(put_off.popleft())
    return [*order, *put_off]


def dual_pipe_v(rank: int, ranks: int, chunks: int, micro_batches: int) -> list[Pass]:
    """Returns a rank's passes under DeepSeek's DualPipeV.

    A micro-batch visits chunk 0 on its way from the first rank to the last, and chunk 1 on its way back.
    """
    out, back = _each_micro_batch("forward", 0), _each_micro_batch("forward", 1)
    grad_out, grad_back = _each_micro_batch("backward", 0), _each_micro_batch("backward", 1)
    after, up_to = ranks - 1 - rank, rank + 1
    phases = [
        (2 * after, [out]),
        (up_to, [out, back]),
        (after, [grad_back, back]),
        (micro_batches - 2 * after - up_to, [out, grad_back, back, grad_out]),
        (after, [grad_back, back, grad_out]),
        (up_to, [grad_back, grad_out]),
        (after, [grad_out]),
    ]
    return [next(passes) for repeats, pattern in phases for passes in pattern * repeats]


def _each_micro_batch(kind: Kind, chunk: int) -> Iterator[Pass]:
    return (Pass(kind, chunk, number) for number in count())


def _lead(chunks: int) -> int:
    """Returns how many forward passes a rank runs ahead of the next rank.

    With several chunks it is two, and the extra pass gives transfers time to arrive.
    """
    return 1 if chunks == 1 else 2
