"""Counted work and memory: what windows and context ranks are there to save."""

import json
from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megadeep.config.layout import Layout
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


def _saved_and_order(world, heads, window):
    """The elements kept for the backward pass over one process's, and the order of transfers and kernels."""
    backend, order = backend_for(CPU, "native"), []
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

    def noting(owner, name, word):
        original = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *a, **k: (order.append(word), original(*a, **k))[1])

    with noting(ContextGroup, "all_to_all", "send"), noting(attention, "_launch", "attend"):
        attend(spec, Runtime(backend=backend, context_group=group), heads).sum().backward()
    return saved[1] / saved[0], order


@pytest.mark.parametrize(
    ("heads", "window"),
    [(Heads(4, 4, 8), None), (Heads(3, 3, 8), None), (Heads(3, 3, 8), 8)],
    ids=["heads", "keys", "window"],
)
def test_a_rank_keeps_its_share_and_computes_while_the_next_piece_travels(heads, window):
    for share, order in on_ranks(2, _saved_and_order, heads, window):
        assert share == 0.5
        kernels = [place for place, word in enumerate(order) if word == "attend"]
        forward, backward = kernels[: len(kernels) // 2], kernels[len(kernels) // 2 :]
        assert order[: forward[0]].count("send") >= 3  # All pieces set off before the first is computed.
        assert "send" in order[backward[0] : backward[-1]]  # Gradients leave while others are computed.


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
