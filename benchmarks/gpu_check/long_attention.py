"""Checks and times attention and the head of deep-7b on one long sequence, in bf16.

Alone it measures one GPU. As one of several ranks, it measures the transports between context ranks.
"""

import argparse
import json
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks.fused_op import median_seconds, seconds_per_call
from megadeep.config.layout import Layout
from megadeep.config.model import ModelConfig
from megadeep.description.context import SplitAttention, Transport
from megadeep.model.spec import ModelSpec, VocabularySpec
from megadeep.ops.attention import Heads, Pattern
from megadeep.ops.backends import Backend, backend_for
from megadeep.ops.compat import Offsets
from megadeep.ops.self_check.attention import check_offset_attention, check_partial_attention
from megadeep.parallel.collectives import TensorGroup
from megadeep.parallel.context.balance import Form, Sight, keys_route
from megadeep.parallel.context.group import Arriving, ContextGroup
from megadeep.parallel.context.heads import HeadsRoute
from megadeep.parallel.context.keys import KeysRoute, StayingQueries
from megadeep.parallel.mesh import Mesh
from megadeep.parallel.vocabulary import VocabularyTable
from megadeep.runtime.launch import Launch
from megadeep.runtime.process_group import join_world
from megadeep.runtime.torch_settings import torch_settings
from megadeep.world import World

BF16 = torch.bfloat16
TOLERANCE = 2e-2  # of a result's norm. Late tokens' values are small, so a bound on elements would miss them.
CONTEXT, DOCUMENT_LENGTH = 32, 512
Attend = Callable[[Tensor], Tensor]
Figures = dict[str, float | str]


class Setting(NamedTuple):
    backend: Backend
    heads: Heads
    length: int
    window: int
    ids: int
    samples: int

    def draw(self, rows: int, heads: int) -> Tensor:
        """The same on all ranks."""
        torch.manual_seed(rows + heads)
        return torch.randn(rows, heads * self.heads.width, dtype=BF16, device=self.backend.device)

    def operands(self, rows: int) -> tuple[Tensor, Tensor]:
        """The packed projection, and the output's gradient."""
        queries, keys, _ = self.heads
        return self.draw(rows, queries + 2 * keys), self.draw(rows, queries)

    def pattern(self, length: int, window: int | None) -> Pattern:
        if window is None:
            return Pattern(1, None, True)
        starts = torch.tensor([0, length], dtype=torch.int32, device=self.backend.device)
        return Pattern(1, None, True, Offsets(starts, starts, length, length, window))

    def unsplit(self, pattern: Pattern) -> Attend:
        return lambda qkv: self.backend.self_attention(qkv, self.heads, pattern, None, None)

    def keys_route(self, group: ContextGroup, split: SplitAttention) -> KeysRoute:
        sight = Sight(torch.tensor([0, split.seq_len]), True, split.window)
        return keys_route(group, split, sight, Form("offsets", BF16, self.backend.device))

    def measure(self, name: str, step: Callable[[], Any]) -> Figures:
        """The memory is what a call takes beside the tensors that exist before it."""
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        seconds = median_seconds({name: step}, self.samples, self.backend.device)[name]
        return {
            f"{name}: ms": 1e3 * seconds,
            f"{name}: GB": (torch.cuda.max_memory_allocated() - before) / 1e9,
        }


def both_passes(attend: Attend, qkv: Tensor, upstream: Tensor) -> tuple[Tensor, Tensor]:
    out = attend(leaf := qkv.detach().requires_grad_())
    return out.detach(), torch.autograd.grad(out, leaf, upstream)[0]


def largest_difference(name: str, found: tuple[Tensor, ...], expected: tuple[Tensor, ...]) -> float:
    pairs = zip(found, expected, strict=True)
    differences = [float((a.float() - b.float()).norm() / b.float().norm()) for a, b in pairs]
    if not all(difference <= TOLERANCE for difference in differences):
        raise SystemExit(f"{name}: the output and the gradient are off by {differences} of their norms")
    return max(differences)


def against_the_formula(setting: Setting) -> Figures:
    backend, heads, length, window, *_ = setting
    statuses = {
        "a window": check_offset_attention(backend.device, BF16, heads, length, True, window),
        "partial queries": check_partial_attention(backend, BF16, heads, True, None, False),
        "partial queries in a window": check_partial_attention(backend, BF16, heads, True, window, False),
    }
    for name, (kernel, mismatch) in statuses.items():
        if mismatch:
            raise SystemExit(f"{kernel} with {name} differs from float64: {mismatch}")
    return {name: f"{kernel} matches float64" for name, (kernel, _) in statuses.items()}


def growing_lengths(setting: Setting) -> Figures:
    figures: Figures = {}
    for length in (setting.length // 16, setting.length // 4, setting.length):
        operands = setting.operands(length)
        for name, window in ("full", None), (f"window {setting.window:,}", setting.window):
            step = partial(both_passes, setting.unsplit(setting.pattern(length, window)), *operands)
            figures |= setting.measure(f"{length:,} tokens, {name}", step)
    return figures


def packed_documents(setting: Setting) -> Figures:
    """FlashAttention launches blocks for every sequence as if it were as long as it is told one may be."""
    length, figures = setting.length, Figures()
    starts = torch.arange(0, length + 1, DOCUMENT_LENGTH, dtype=torch.int32, device=setting.backend.device)
    operands = setting.operands(length)
    for name, most in ("a sequence", length), ("a document", DOCUMENT_LENGTH):
        attend = setting.unsplit(Pattern(1, None, True, Offsets(starts, starts, most, most)))
        step = partial(both_passes, attend, *operands)
        figures |= setting.measure(f"{len(starts) - 1} documents, launched for the length of {name}", step)
    return figures


class OneLane(ContextGroup):
    def on_lane(self, number: int, device: torch.device) -> AbstractContextManager[Any]:
        return nullcontext()


class KeysAtHand(NamedTuple):
    """In place of the all-gather, so that one GPU can do a rank's work."""

    kv: Tensor
    rows: int

    def fetch(self, held: Tensor) -> Arriving:
        return lambda: self.kv

    def give_back(self, grad: Tensor) -> Arriving:
        return lambda: grad[: self.rows]


def share_of_a_rank(setting: Setting) -> Figures:
    """One rank's work under `keys`, without the transfers. A race between lanes would change its results."""
    backend, heads, length, *_ = setting
    rows = length // CONTEXT
    split = SplitAttention(CONTEXT, rows, length, heads.queries, heads.keys, None)
    keys, operands = KeysAtHand(setting.draw(length, 2 * split.pieces[0][1]), rows), setting.operands(rows)
    figures, results = Figures(), []
    for name, kind in ("with lanes", ContextGroup), ("on one stream", OneLane):
        route = setting.keys_route(kind(CONTEXT // 2, CONTEXT), split)
        attend = partial(
            route._replace(queries=StayingQueries(), keys=keys).attend, heads=heads, backend=backend
        )
        results.append(both_passes(attend, *operands))
        name = f"one of {CONTEXT} context ranks, {name}"
        figures |= setting.measure(f"{name}, forward", partial(attend, operands[0]))
        figures |= setting.measure(name, partial(both_passes, attend, *operands))
    return figures | {"lanes: difference from one stream": largest_difference("the lanes", *results)}


def chunked_head(setting: Setting) -> Figures:
    """Each chunk goes backward at once, as in a training step."""
    backend, (queries, _, width), length, _, ids, _ = setting
    model = ModelConfig(layers=1, hidden=queries * width, heads=queries)
    head = VocabularyTable(ModelSpec(model, VocabularySpec(ids), length).token_table, TensorGroup(), backend)
    (slot,) = head.slots
    weight = torch.randn(slot.numel, device=backend.device).mul_(model.hidden**-0.5)
    slot.bind(weight.to(BF16), torch.zeros_like(weight))
    x, targets = setting.draw(length, queries), torch.arange(length, device=backend.device) % ids

    def step() -> Tensor:
        chunks = head.chunks(x.detach(), targets)
        for rows, wanted in chunks:
            head.cross_entropy(rows.requires_grad_(), wanted).sum().backward()
        return torch.cat([rows.grad for rows, _ in chunks])

    if not step().isfinite().all():
        raise SystemExit("the head's gradient is not finite")
    figures = setting.measure(f"head, {length:,} tokens × {ids:,} ids", step)
    return figures | {
        "head: chunks": len(head.chunks(x, targets)),
        "whole logits: GB": 2 * length * ids / 1e9,
    }


def transports(setting: Setting, world: World) -> Figures:
    """Each rank compares its rows with the whole attention, which it also computes."""
    backend, heads, ranks = setting.backend, setting.heads, world.size
    group, rows = Mesh(Layout(context=ranks), world.rank).context_group(), setting.length // 16
    length, own, figures = ranks * rows, slice(world.rank * rows, (world.rank + 1) * rows), Figures()
    operands = setting.operands(length)
    held = [each[own].clone() for each in operands]
    for transport, window in ("heads", None), ("keys", None), ("window", setting.window):
        split, pattern = (
            _forced(transport)(ranks, rows, length, *heads[:2], window),
            setting.pattern(length, window),
        )
        route = (
            HeadsRoute(group, split, pattern, length)
            if transport == "heads"
            else setting.keys_route(group, split)
        )
        shared = partial(both_passes, partial(route.attend, heads=heads, backend=backend), *held)
        alone = partial(both_passes, setting.unsplit(pattern), *operands)
        name = f"{transport}, {length:,} tokens on {ranks} GPUs"
        difference = largest_difference(name, shared(), tuple(each[own] for each in alone()))
        seconds = [_seconds_together(step, setting.samples, world) for step in (shared, alone)]
        figures[f"{name}: difference from one process"] = max(world.all_gather(difference))
        figures |= {f"{name}: ms": 1e3 * seconds[0], f"{name}: speed-up over one": seconds[1] / seconds[0]}
    return figures


def _forced(transport: Transport) -> type[SplitAttention]:
    return type("Forced", (SplitAttention,), {"transport": transport})


def _seconds_together(step: Callable[[], Any], calls: int, world: World) -> float:
    """The slowest rank's. All must make the same number of calls."""
    world.barrier()
    return max(world.all_gather(seconds_per_call(step, calls, torch.device("cuda", world.rank))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the file for the figures, as JSON")
    sizes = {"length": 131072, "window": 4096, "heads": 16, "width": 128, "ids": 128256, "samples": 3}
    for name, default in (sizes | {"rank": 0, "ranks": 1, "port": 0}).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()
    torch.cuda.set_device(device := torch.device("cuda", given.rank))
    heads = Heads(given.heads, given.heads // 2, given.width)
    setting = Setting(
        backend_for(device, "native"), heads, given.length, given.window, given.ids, given.samples
    )
    with torch_settings(deterministic=False), torch.autograd.set_multithreading_enabled(False):
        if given.ranks == 1:
            measures = against_the_formula, growing_lengths, packed_documents, share_of_a_rank, chunked_head
            figures = {name: value for measure in measures for name, value in measure(setting).items()}
        else:
            launch = Launch(given.rank, given.ranks, given.rank, given.ranks, "127.0.0.1", given.port)
            figures = transports(setting, join_world(launch, device))
            dist.destroy_process_group()
    if given.rank == 0:
        given.out.write_text(json.dumps(figures))


if __name__ == "__main__":
    main()
