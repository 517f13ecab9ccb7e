"""Tries users' layers before a run: nothing may depend on the layout, or be left untrained in silence."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from megadeep.config.model import ModelConfig
from megadeep.errors import UserError
from megadeep.model.own_layers import OwnClass
from megadeep.ops.self_check.attention import graph_nodes

_ROUNDING = 1e-3  # of a result's norm


@torch.inference_mode(False)
@torch.enable_grad()
def try_own_layers(config: ModelConfig, seq_len: int, device: torch.device) -> list[str]:
    """Raises for what cannot be trained, and returns warnings. It runs each class on two random sequences."""
    warnings = []
    for key in ("attention_class", "ffn_class"):
        if getattr(config, key) is not None:
            own = OwnClass(key, config)
            warnings += [f"{own} {warning}" for warning in _Trial(own, seq_len, device).run()]
    return warnings


class _Trial:
    def __init__(self, own: OwnClass, seq_len: int, device: torch.device) -> None:
        self.own, self.config, self.device = own, own.config, device
        self.module = own.build("trial")
        self.generator = torch.Generator().manual_seed(0)
        self.x = self._noise((2, seq_len, self.config.hidden))
        self.causal = self.config.arch != "encoder"

    def run(self) -> Iterator[str]:
        own, module = self.own, self.module
        self._check_construction(own.build("trial"))
        beta = min(self.config.constants(depth).beta for depth in self.config.stacks)
        if any(p.dim() > 1 for p in module.parameters()) and (obstacle := own.apply_beta(module, beta)):
            yield f"keeps its initial weights, without β: {obstacle}"
        if own.key == "attention_class" and not own.takes_mask(module):
            if not self.config.attend_across_documents:
                self._refuse("must take attn_mask and is_causal, as model.attend_across_documents is false")
            if self.config.arch != "decoder":
                yield "takes no attn_mask and is_causal, so it sees padding, and cannot tell the stacks apart"
        with torch.no_grad():  # A projection that starts at zero would hide all that comes before it.
            for parameter in module.to(self.device).parameters():
                parameter.add_(self._noise(parameter.shape), alpha=0.02)
        out = self._checked_pass()
        yield from self._untrained(out)
        with torch.no_grad():
            if not _close(self._call(self.x), out):
                self._refuse("gives another result each time, so the result would depend on the layout")
            if not _close(self._call(self.x[1:]), out[1:]):
                self._refuse("mixes the sequences of a batch, so its result would depend on the layout")
            half = self.x.shape[1] // 2
            other_ending = torch.cat([self.x[:, :half], self._noise(self.x[:, half:].shape)], dim=1)
            if self.causal and not _close(self._call(other_ending)[:, :half], out[:, :half]):
                yield "lets a token see later ones, so a decoder can read the tokens that it should predict"

    def _check_construction(self, twin: nn.Module) -> None:
        theirs = dict(twin.named_parameters()) | dict(twin.named_buffers())
        for name, tensor in (*self.module.named_parameters(), *self.module.named_buffers()):
            if isinstance(tensor, nn.Parameter) and tensor is theirs.get(name):
                self._refuse(f"shares {name} between its instances; each layer needs parameters of its own")
            if name not in theirs or not torch.equal(tensor, theirs[name]):
                self._refuse(
                    f"gives {name} other values from the same seed; draw them with PyTorch's generator"
                )

    def _checked_pass(self) -> Tensor:
        """One pass, which must change nothing and draw nothing."""
        state, x, draws = self._state(), self.x.clone(), self._generator_state()
        before = {
            name: (each.data_ptr(), each.clone()) for name, each in state.items() if torch.is_tensor(each)
        }
        out = self.module(x, **self._options())
        if not isinstance(out, Tensor) or out.shape != x.shape:
            found = list(out.shape) if isinstance(out, Tensor) else f"a {type(out).__name__}"
            self._refuse(
                f"must map [batch, length, hidden] to the same, but turned {list(x.shape)} into {found}"
            )
        if not torch.equal(x, self.x):
            self._refuse("changes its input in place, and that is the residual stream")
        for name, now in self._state().items():
            if name not in before:
                self._refuse(f"has {name}, which would not be saved; make all parameters in the constructor")
            if now.data_ptr() != before[name][0] or not torch.equal(now, before[name][1]):
                self._refuse(f"changes {name} in a forward pass; such state would depend on the layout")
        if not torch.equal(draws, self._generator_state()):
            self._refuse(
                "draws random numbers, which would depend on the layout; model.dropout acts on its output"
            )
        return out

    def _untrained(self, out: Tensor) -> Iterator[str]:
        reached = {
            id(leaf) for node in graph_nodes(out) if (leaf := getattr(node, "variable", None)) is not None
        }
        parameters = {name: each for name, each in self.module.named_parameters() if each.numel()}
        if reached - set(map(id, self.module.parameters())):
            self._refuse(
                "uses a parameter that is not among its own; keep lists in nn.ModuleList or nn.ParameterList"
            )
        if frozen := [name for name, each in parameters.items() if not each.requires_grad]:
            yield f"has frozen parameters, which are saved but not trained: {', '.join(frozen)}"
        if unused := [
            name for name, each in parameters.items() if each.requires_grad and id(each) not in reached
        ]:
            yield f"got no gradient in a trial for these, which may stay untrained: {', '.join(unused)}"

    def _state(self) -> dict[str, Any]:
        return self.module.state_dict(keep_vars=True) | dict(self.module.named_buffers())

    def _options(self) -> dict[str, Any]:
        return {"attn_mask": None, "is_causal": self.causal} if self.own.takes_mask(self.module) else {}

    def _call(self, x: Tensor) -> Tensor:
        return self.module(x.clone(), **self._options())

    def _noise(self, shape: tuple[int, ...]) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.device)

    def _generator_state(self) -> Tensor:
        of_device = getattr(torch.get_device_module(self.device), "get_rng_state", torch.get_rng_state)
        return torch.cat([torch.get_rng_state(), of_device()])

    def _refuse(self, problem: str) -> None:
        raise UserError(f"{self.own} {problem}")


def _close(found: Tensor, expected: Tensor) -> bool:
    return not (found - expected).norm() > _ROUNDING * expected.norm()
