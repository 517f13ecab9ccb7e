"""Counted work and memory: what windows and context ranks are there to save."""

import json
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megadeep.config.layout import Layout
from megadeep.description.context import SplitAttention
from megadeep.model.context import Context
from megadeep.model.flops import TrainingFlops
from megadeep.model.runtime import Runtime
from megadeep.model.stage import Inputs
from megadeep.ops import compat
from megadeep.ops.attention import Heads
from megadeep.ops.backends import backend_for
from megadeep.ops.backends.cpu import attention
from megadeep.parallel.context.group import ContextGroup
from megadeep.parallel.mesh import Mesh
from tests.gpu.support import BF16, GPU, standin_only
from tests.model.models import END, spec_of
from tests.ranks import on_ranks
from tests.runs import lines, train

CPU = torch.device("cpu")


class Written(TorchDispatchMode):
    """Counts the elements of all tensors that operators return, views aside."""

    elements = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        out = operator(*args, **kwargs or {})
        if not operator.is_view:
            self.elements += sum(each.numel() for each in tree_leaves(out) if isinstance(each, torch.Tensor))
        return out


def attend(spec, runtime, heads):
    """Returns the output of one layer's attention on this rank, from the making of its pattern on."""
    tokens = (torch.arange(spec.seq_len) % 999).clamp(max=END + 1)[None]
    context = Context.of("decoder", tokens, None, None, spec, runtime).for_layer(0, spec.config.window)
    rows = runtime.context_group.rows(spec.seq_len)
    qkv = torch.randn(rows, (heads.queries + 2 * heads.keys) * heads.width, requires_grad=True).clone()
    if context.routes:
        return context.routes[context.window].attend(qkv, heads, runtime.backend)
    return runtime.backend.self_attention(qkv, heads, context.pattern, None, None)


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["native", "torch"])
@pytest.mark.parametrize("across", [True, False])
def test_with_a_window_nothing_grows_faster_than_the_length(kernels, across):
    counts, runtime = [], Runtime(backend=backend_for(CPU, kernels))
    for length in (2048, 16384):
        spec = spec_of(length, heads=1, head_dim=8, window=64, attend_across_documents=across)
        with Written() as written:
            attend(spec, runtime, Heads(1, 1, 8)).sum().backward()
        counts.append(written.elements / length)
    assert counts[1] < 1.05 * counts[0]


@pytest.mark.parametrize("across", [True, False])
def test_the_logged_flops_count_only_the_scores_within_a_window(across):
    tokens = torch.zeros(2, 400, dtype=torch.int64)
    tokens[0, 100] = tokens[1, 390] = END
    documents = [400, 400] if across else [100, 300, 390, 10]
    settings = {"layers": 4, "attend_across_documents": across, "full_attention_every": 4}
    full, windowed = (
        TrainingFlops(spec_of(400, **settings, window=window)).of([(Inputs(tokens), tokens)])
        for window in (None, 50)
    )
    hidden_scores = sum(max(0, place + 1 - 50) for length in documents for place in range(length))
    # Three layers have a window. A score takes two products of the hidden size, and two each going backward.
    assert full - windowed == pytest.approx(3 * hidden_scores * 3 * 4 * 24, rel=0.01)


class Timeline:
    """Counts the transfers, and those that are awaited with no kernel launched since they began."""

    def __init__(self, awaited_at_once):
        self.awaited_at_once, self.kernels, self.transfers, self.exposed = awaited_at_once, 0, 0, 0

    def kernel(self, launch, *args, **kwargs):
        self.kernels += 1
        return launch(*args, **kwargs)

    def transfer(self, name, start, *args, **kwargs):
        work, began = start(*args, **kwargs), self.kernels
        self.transfers += 1

        @cache
        def wait():
            self.exposed += self.kernels == began
            return work is None or work.wait()

        if work is None or name == self.awaited_at_once:
            wait()
        return work and SimpleNamespace(wait=wait)

    @contextmanager
    def recording(self):
        with ExitStack() as stack:
            stack.enter_context(
                mock.patch.object(attention, "_launch", partial(self.kernel, attention._launch))
            )
            for owner, name in (
                (dist, "all_to_all_single"),
                (compat, "all_gather"),
                (compat, "reduce_scatter"),
            ):
                noted = partial(self.transfer, name, getattr(owner, name))
                stack.enter_context(mock.patch.object(owner, name, noted))
            yield


def _saved_and_exposed(world, heads, window, awaited_at_once=None):
    """The bytes kept for the backward pass over one process's, and each pass's share of exposed transfers."""
    backend = backend_for(CPU, "native")
    spec, saved = spec_of(512, heads=heads.queries, kv_heads=heads.keys, head_dim=8, window=window), []
    for group in (ContextGroup(), Mesh(Layout(context=world.size), world.rank).context_group()):
        sizes = {}

        def pack(tensor, sizes=sizes):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            out = attend(spec, Runtime(backend=backend, context_group=group), heads)
        saved.append(sum(sizes.values()))
    out.sum().backward()

    forward, backward = Timeline(awaited_at_once), Timeline(awaited_at_once)
    with forward.recording():
        out = attend(spec, Runtime(backend=backend, context_group=group), heads)
    with backward.recording():
        out.sum().backward()
    return saved[1] / saved[0], [each.exposed / each.transfers for each in (forward, backward)]


TRANSPORTS = {"heads": (Heads(4, 4, 8), None), "keys": (Heads(3, 3, 8), None), "window": (Heads(3, 3, 8), 8)}


def one_piece(transport):
    """Only the first piece's way there and the last one's way back have no kernel to hide behind."""
    heads, window = TRANSPORTS[transport]
    split = SplitAttention(2, 256, 512, heads.queries, heads.keys, window)
    assert split.transport == transport and len(split.pieces) > 1
    return 1 / len(split.pieces)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_rank_keeps_its_share_and_computes_while_the_next_piece_travels(transport):
    for share, exposed in on_ranks(2, _saved_and_exposed, *TRANSPORTS[transport]):
        assert share == 0.5
        assert exposed == pytest.approx([one_piece(transport)] * 2)


@pytest.mark.parametrize(
    ("transport", "collective"),
    [
        *((each, "all_to_all_single") for each in TRANSPORTS),
        ("keys", "all_gather"),
        ("keys", "reduce_scatter"),
    ],
)
def test_a_transfer_that_is_awaited_at_once_is_noticed(transport, collective):
    for _, exposed in on_ranks(2, _saved_and_exposed, *TRANSPORTS[transport], collective):
        assert max(exposed) > 1.1 * one_piece(transport)


def _note_the_launches(folder, trainer):
    attend = compat.variable_length_attention

    def noted(queries, keys, values, offsets, causal):
        if torch.is_grad_enabled():
            with open(folder / "launches", "a") as file:
                print(json.dumps([offsets.queries.diff().tolist(), offsets.most_queries]), file=file)
        return attend(queries, keys, values, offsets, causal)

    compat.variable_length_attention = noted


@pytest.mark.slow
@standin_only
def test_in_a_long_sequence_the_kernel_is_launched_for_the_documents_that_there_are(tmp_path):
    path = tmp_path / "texts.jsonl"
    path.write_text("".join(json.dumps({"text": "a" * (100 + n)}) + "\n" for n in range(300)))
    settings = {"data.train": path, "data.seq_len": 16384, "data.valid": 0, "model.layers": 1}
    settings |= {"model.attend_across_documents": False, "train.global_batch": 1, "train.micro_batch": 1}
    settings |= {"train.steps": 1} | GPU | BF16
    train(tmp_path / "run", settings, before=partial(_note_the_launches, tmp_path))
    ((lengths, most),) = lines(tmp_path / "launches")
    assert sum(lengths) == 16384 and min(lengths) > 0 and most == max(lengths) <= 400
