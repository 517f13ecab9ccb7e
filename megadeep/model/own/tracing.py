"""Watching the operators of one pass through a user's module, to learn its costs and its weights' roles."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megadeep.description.traced import Trace
from megadeep.model.own.classes import own_tensors
from megadeep.nn.projections import branch_projections

# For each product of two operands, the place of the first among the operator's arguments.
_PRODUCTS = {"mm": 0, "bmm": 0, "_grouped_mm": 0, "addmm": 1, "baddbmm": 1}
_NONE: frozenset[str] = frozenset()


class Tracer(TorchDispatchMode):
    """Counts the operators of `run`. It cannot see into a kernel that is no PyTorch operator."""

    def __init__(self, module: nn.Module, x: Tensor, length: int | None) -> None:
        """`x` is the input, and `length` that of its sequences, if the module sees any."""
        super().__init__()
        self.module, self.length = module, length
        self.tokens = x.shape[0] * (length or 1)
        self.counts: dict[str, int] = defaultdict(int)
        # By storage: the weights that a value is computed from alone, or that it has passed through last.
        self.weights = {
            _storage(each): frozenset([path] * (each.dim() > 1)) for path, each in module.named_parameters()
        }
        self.latest: dict[int, frozenset[str]] = defaultdict(frozenset)
        self.reads: dict[str, frozenset[str]] = defaultdict(frozenset)  # the weights just before each
        self.outputs: dict[str, int] = {}  # the width of each weight's product
        self._alive: list[Tensor] = []  # so that no storage's address is used twice
        self._saved: set[int] = set()

    def run(self, call: Callable[[], Any]) -> Any:
        with torch.autograd.graph.saved_tensors_hooks(self._save, lambda tensor: tensor), self:
            return call()

    def trace(self) -> Trace:
        counts, scores = self.counts, self.tokens * (self.length or 1)
        return Trace(
            own_tensors(self.module),
            flops=counts["flops"] // self.tokens,
            flops_per_score=counts["score_flops"] // scores,
            gemms=counts["gemms"],
            launches=counts["launches"],
            moved=counts["moved"] // self.tokens,
            saved=counts["saved"] // self.tokens,
            saved_per_score=counts["saved_scores"] // scores,
        )

    def feed_forward_trace(self, output: Tensor) -> Trace:
        """With roles: a weight that makes the output is `down`, and one that leads to such a weight is `up`.

        A trace cannot tell `gate` from `up`, so the layer's name does that. `beta_roles` has the last word.
        """
        downs = {path for path in self.latest[_storage(output)] if self.outputs[path] == output.shape[-1]}
        roles, pending = dict.fromkeys(downs, "down"), list(downs)
        while pending:
            found = self.reads[pending.pop()] - roles.keys()
            roles |= dict.fromkeys(found, "up")
            pending += found
        given = getattr(self.module, "beta_roles", None) or {}
        paths = {id(parameter): path for path, parameter in self.module.named_parameters()}
        for name, weight, named, bias in branch_projections("", self.module, given):
            is_given = any(f".{name}".endswith(f".{ending}.weight") for ending in given)
            if (path := paths.get(id(weight))) and (is_given or (roles.get(path), *named) == ("up", "gate")):
                roles[path] = named[0] if named else "own"
            if path in roles and id(bias) in paths:
                roles[paths[id(bias)]] = roles[path]
        trace = self.trace()
        return replace(trace, tensors=tuple(replace(t, role=roles.get(t.path, "own")) for t in trace.tensors))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        inputs, outputs = _tensors((args, kwargs)), _tensors(result)
        self._alive += inputs + outputs
        if func.is_view or not outputs:
            return result
        read = [_storage(each) for each in inputs if each.is_floating_point()]  # Indices carry no scale.
        values = [self.weights.get(storage) for storage in read]
        if values and None not in values:
            self.weights |= dict.fromkeys(map(_storage, outputs), _NONE.union(*filter(None, values)))
            return result
        latest = _NONE.union(*(self.latest[storage] for storage in read))
        passed = self._count(func.overloadpacket.__name__, args, inputs, outputs)
        for path in passed:
            self.reads[path] |= latest
        for each in outputs:
            self.latest[_storage(each)] |= passed or latest
        return result

    def _count(self, name: str, args: Any, inputs: list[Tensor], outputs: list[Tensor]) -> frozenset[str]:
        """Counts one operator, and returns the weights that it has multiplied by."""
        counts, out = self.counts, outputs[0]
        if name in _PRODUCTS:
            left, right = args[_PRODUCTS[name] :][:2]
            is_scores = self._is_scores(out) or self._is_scores(left)
            flops, widths = (
                2 * out.numel() * left.shape[-1],
                [(left, left.shape[-2]), (right, right.shape[-1])],
            )
        elif name == "convolution":
            is_scores, flops, widths = False, 2 * out.numel() * args[1][0].numel(), [(args[1], out.shape[1])]
        elif "scaled_dot_product" in name:
            queries, keys, values = args[:3]
            is_scores, widths = True, []
            flops = 2 * queries.shape[:-1].numel() * keys.shape[-2] * (keys.shape[-1] + values.shape[-1])
        else:
            counts["launches"] += 1
            counts["moved"] += sum(each.numel() for each in inputs + outputs)
            return _NONE
        passed = {path: width for each, width in widths for path in self.weights.get(_storage(each), ())}
        counts["gemms"] += 1
        counts["score_flops" if is_scores and not passed else "flops"] += flops
        self.outputs |= passed
        return frozenset(passed)

    def _save(self, tensor: Tensor) -> Tensor:
        if (storage := _storage(tensor)) not in self.weights and storage not in self._saved:
            self._saved.add(storage)
            self._alive.append(tensor)
            values = tensor.untyped_storage().nbytes() // torch.float32.itemsize
            self.counts["saved_scores" if self._is_scores(tensor) else "saved"] += values
        return tensor.detach()

    def _is_scores(self, tensor: Tensor) -> bool:
        return tensor.dim() > 2 and tensor.shape[-2:] == (self.length, self.length)


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _tensors(nested: Any) -> list[Tensor]:
    return [each for each in tree_leaves(nested) if isinstance(each, Tensor) and each.layout == torch.strided]
