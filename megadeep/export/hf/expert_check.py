"""Checks a mixture that was exported to a stock class, with one expert in memory at a time.

It reads the files as `transformers` does, without the export's table of names. Every expert runs on the same
random tokens and no router chooses, so no expert goes unchecked, and rounding cannot flip a route.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor

from megadeep.checkpoint.reader import Checkpoint
from megadeep.export.hf.settings import ALWAYS_NORMALISING
from megadeep.ops.experts.routing import RoutingSettings, gates_of

_TOKENS = 8
_ALLOWED_ERROR = 1e-4  # in every dtype, as the checkpoint's weights are rounded like the export's
_ROLES = ("gate", "up", "down")


@torch.no_grad()
def unlike_part(checkpoint: Checkpoint, folder: Path, dtype: torch.dtype) -> str | None:
    """Names the first router or expert whose results differ from the checkpoint's."""
    exported = _Exported(folder)
    for part, found, expected in _results(checkpoint, exported, dtype):
        if found.shape != expected.shape or not (found - expected).norm() <= _ALLOWED_ERROR * expected.norm():
            return part
    return None


def _results(
    checkpoint: Checkpoint, exported: "_Exported", dtype: torch.dtype
) -> Iterator[tuple[str, Tensor, Tensor]]:
    spec = checkpoint.manifest.spec
    experts, (depth,) = spec.config.experts, spec.config.stacks
    assert experts is not None
    x = torch.randn(_TOKENS, spec.config.hidden, generator=torch.Generator().manual_seed(0))
    unscaled = RoutingSettings(experts.active, experts.scores == "sigmoid", experts.normalises, 1.0)
    first = torch.arange(experts.active).expand(_TOKENS, -1)

    def ours(name: str, factor: float = 1.0) -> Tensor:
        return checkpoint.whole_tensor(name).mul_(factor).to(dtype).float()

    for layer in experts.mixture_layers(depth.layers):
        names = {(each.role, each.expert): each.name for each in spec.layer_tensors(depth, layer)}
        logits, theirs = F.linear(x, ours(names["router", None])), F.linear(x, exported.router(layer))
        yield f"router of layer {layer}", theirs, logits
        yield f"gating of layer {layer}", exported.first_gates(theirs), gates_of(logits, first, unscaled)
        for number in range(experts.count):
            own = (ours(names[role, number], experts.gate_scale if role == "down" else 1) for role in _ROLES)
            yield (
                f"expert {number} of layer {layer}",
                _swiglu(x, *exported.expert(layer, number)),
                _swiglu(x, *own),
            )


def _swiglu(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


class _Exported:
    def __init__(self, folder: Path) -> None:
        self.config: dict[str, Any] = json.loads((folder / "config.json").read_bytes())
        self.is_like_mixtral = self.config["model_type"] in ALWAYS_NORMALISING
        self.files: dict[str, Path] = {}
        for path in folder.glob("*.safetensors"):
            with safe_open(path, "pt") as file:
                self.files |= dict.fromkeys(file.keys(), path)

    def router(self, layer: int) -> Tensor:
        return self._weights(layer, "gate")[0]

    def expert(self, layer: int, number: int) -> list[Tensor]:
        own = ("w1", "w3", "w2") if self.is_like_mixtral else ("gate_proj", "up_proj", "down_proj")
        return self._weights(layer, *(f"experts.{number}.{each}" for each in own))

    def first_gates(self, logits: Tensor) -> Tensor:
        """The gates, if each token chose the first experts."""
        chosen = self.config["num_experts_per_tok"]
        if self.is_like_mixtral or self.config["norm_topk_prob"]:
            return logits[:, :chosen].softmax(dim=1)
        return logits.softmax(dim=1)[:, :chosen]

    def _weights(self, layer: int, *modules: str) -> list[Tensor]:
        block, found = "block_sparse_moe" if self.is_like_mixtral else "mlp", []
        for name in (f"model.layers.{layer}.{block}.{module}.weight" for module in modules):
            with safe_open(self.files[name], "pt") as file:
                found.append(file.get_tensor(name).float())
        return found
