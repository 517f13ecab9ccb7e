"""Checks an export by running its files as a plain Transformer, and comparing with the checkpoint.

It knows nothing of α, and needs no `transformers`.
"""

import json
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor

from megadeep.checkpoint.reader import Checkpoint
from megadeep.export.hf import names
from megadeep.export.hf.folding import BUILT_IN_EPS
from megadeep.export.hf.names import Module
from megadeep.export.module import LoadedTransformer
from megadeep.rules import Arch, Depth

_TOKENS = 32


@torch.no_grad()
def logit_error(checkpoint: Checkpoint, folder: Path) -> float:
    """Returns the largest difference in logits, divided by the largest logit if that is above 1.

    It holds only one copy of the model at a time.
    """
    spec = checkpoint.manifest.spec
    shape = len(spec.config.stacks), 1, min(_TOKENS, spec.seq_len)
    inputs = torch.randint(spec.vocabulary.size, shape, generator=torch.Generator().manual_seed(0))
    special = [token for token in (spec.vocabulary.end_id, spec.vocabulary.pad_id) if token is not None]
    inputs[torch.isin(inputs, torch.tensor(special, dtype=torch.long))] = min({0, 1, 2} - set(special))
    expected = LoadedTransformer(checkpoint)(*inputs)[0]
    found = _Exported(folder, spec.config.arch, spec.config.heads).logits(inputs[:, 0], spec.config.stacks)
    return float((found - expected).abs().max() / expected.abs().max().clamp(min=1))


class _Exported:
    def __init__(self, folder: Path, arch: Arch, heads: int) -> None:
        self.arch, self.heads, self.config = arch, heads, json.loads((folder / "config.json").read_bytes())
        self.tensors = {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}
        self.norms_first = self.config.get("do_layer_norm_before") or self.config["model_type"] == "mbart"
        activation = self.config.get("activation_function") or self.config["hidden_act"]
        self.activation = torch.nn.GELU("tanh") if activation == "gelu_new" else getattr(F, activation)

    def logits(self, inputs: Tensor, stacks: list[Depth]) -> Tensor:
        x = None
        for tokens, depth in zip(inputs, stacks, strict=True):
            x = self._stack(tokens, depth, x)
        assert x is not None
        if self.arch == "encoder":
            x = self._norm(
                self.activation(F.linear(x, *self._pair(names.BERT_HEAD_DENSE))), names.BERT_HEAD_NORM
            )
        return x @ self._table("tokens" if self.config["tie_word_embeddings"] else "head").float().T

    def _stack(self, tokens: Tensor, depth: Depth, memory: Tensor | None) -> Tensor:
        stack, places = depth.stack, torch.arange(len(tokens)) + names.POSITION_OFFSET[self.arch]
        x = self._table("tokens")[tokens].float() + self._table("positions", stack)[places]
        if self.arch != "decoder":
            x = self._norm(x, self._name(Module("embed_norm", stack)))
        for layer in range(depth.layers):
            for sublayer in ("attn", "ffn") if memory is None else ("attn", "cross", "ffn"):
                place = Module("stream_norm", stack, layer, sublayer)
                norm = self._name(place)
                x = x + self._branch(self._norm(x, norm) if self.norms_first else x, place, memory)
                x = x if self.norms_first else self._norm(x, norm)
        return self._norm(x, self._name(Module("final_norm", stack))) if self.norms_first else x

    def _branch(self, x: Tensor, place: Module, memory: Tensor | None) -> Tensor:
        def linear(x: Tensor, role: str) -> Tensor:
            return F.linear(x, *self._pair(self._name(place._replace(role=role))))

        if place.sublayer == "ffn":
            return linear(self.activation(linear(x, "up")), "down")
        read = memory if memory is not None and place.sublayer == "cross" else x
        parts = linear(x, "q"), linear(read, "k"), linear(read, "v")
        q, k, v = (part.unflatten(1, (self.heads, -1)).transpose(0, 1) for part in parts)
        out = F.scaled_dot_product_attention(q, k, v, is_causal=place.stack == "decoder" and read is x)
        return linear(out.transpose(0, 1).flatten(1), "out")

    def _norm(self, x: Tensor, module: str) -> Tensor:
        return F.layer_norm(
            x, x.shape[1:], *self._pair(module), self.config.get("layer_norm_eps", BUILT_IN_EPS)
        )

    def _pair(self, module: str) -> tuple[Tensor, Tensor]:
        return self.tensors[f"{module}.weight"].float(), self.tensors[f"{module}.bias"].float()

    def _table(self, role: str, stack: str | None = None) -> Tensor:
        return self.tensors[f"{self._name(Module(role, stack))}.weight"]

    def _name(self, module: Module) -> str:
        return names.hf_module(self.arch, module)
