"""The checks that the trials of all kinds of class share."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from megadeep.errors import UserError
from megadeep.model.own.classes import OwnClass
from megadeep.model.own.losses import Terms, with_terms
from megadeep.model.own.tracing import Tracer
from megadeep.ops.self_check.attention import graph_nodes

_ROUNDING = 1e-3  # of a result's norm


class Checks:
    """Builds one instance of a class, and collects warnings about it."""

    def __init__(self, own: OwnClass, device: torch.device, index: int | None = None) -> None:
        self.own, self.device, self.generator = own, device, torch.Generator().manual_seed(0)
        self.warnings: list[str] = []
        self.module = own.build("trial", index=index)
        self._check_construction(own.build("trial", index=index))

    def perturb(self, size: float) -> None:
        """A projection that starts at zero would hide all that comes before it."""
        with torch.no_grad():
            for parameter in self.module.to(self.device).parameters():
                parameter.add_(self.noise(parameter.shape), alpha=size)

    def checked_pass(
        self, run: Callable[[Tensor], Any], given: Tensor, tracer: Tracer
    ) -> tuple[Tensor, Terms]:
        """One traced pass, which must keep the shape, change nothing and draw nothing."""
        state, x, draws = self._state(), given.clone().requires_grad_().clone(), self._generator_state()
        before = {
            name: (each.data_ptr(), each.clone()) for name, each in state.items() if torch.is_tensor(each)
        }
        out, terms = tracer.run(lambda: with_terms(lambda: run(x)))
        if not isinstance(out, Tensor) or out.shape != x.shape:
            found = list(out.shape) if isinstance(out, Tensor) else f"a {type(out).__name__}"
            self.refuse(f"must return a tensor in its input's shape, but turned {list(x.shape)} into {found}")
        if not torch.equal(x, given):
            self.refuse("changes its input in place, and that is the residual stream")
        for name, now in self._state().items():
            if name not in before:
                self.refuse(f"has {name}, which would not be saved; make all parameters in the constructor")
            if now.data_ptr() != before[name][0] or not torch.equal(now, before[name][1]):
                self.refuse(f"changes {name} in a forward pass; such state would depend on the layout")
        if not torch.equal(draws, self._generator_state()):
            self.refuse(
                "draws random numbers, which would depend on the layout; model.dropout acts on its output"
            )
        return out, terms

    @torch.no_grad()
    def check_repeat(self, run: Callable[[Tensor], Tensor], given: Tensor, out: Tensor) -> None:
        """A second pass must give the first one's `out`. It may have filled a cache, but no counter moves."""
        before, again = self._numbers(), run(given.clone())
        for name, now in self._numbers().items():
            if abs(now - before.get(name, now)) > _ROUNDING * abs(now) * isinstance(now, float):
                self.refuse(f"changes {name} in each forward pass; such state would depend on the layout")
        if not is_close(again, out):
            self.refuse("gives another result each time, so the result would depend on the layout")

    def unreached(self, *results: Tensor) -> list[str]:
        """The parameters that should train, but that none of the results depends on."""
        nodes = (node for result in results for node in graph_nodes(result))
        leaves = (getattr(node, "variable", None) for node in nodes)
        reached = {id(leaf) for leaf in leaves if isinstance(leaf, nn.Parameter)}
        if reached - set(map(id, self.module.parameters())):
            self.refuse(
                "uses a parameter that is not among its own; keep lists in nn.ModuleList or nn.ParameterList"
            )
        parameters = self.module.named_parameters()
        return [name for name, p in parameters if p.numel() and p.requires_grad and id(p) not in reached]

    def warn_of_unreached(self, names: list[str]) -> None:
        if names:
            self.warn(f"got no gradient in a trial for these, which may stay untrained: {', '.join(names)}")

    def noise(self, shape: tuple[int, ...]) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.device)

    def warn(self, problem: str) -> None:
        self.warnings.append(f"{self.own} {problem}")

    def refuse(self, problem: str) -> NoReturn:
        raise UserError(f"{self.own} {problem}")

    def _check_construction(self, twin: nn.Module) -> None:
        theirs = dict(twin.named_parameters()) | dict(twin.named_buffers())
        for name, tensor in (*self.module.named_parameters(), *self.module.named_buffers()):
            if isinstance(tensor, nn.Parameter) and tensor is theirs.get(name):
                self.refuse(f"shares {name} between its instances; each layer needs parameters of its own")
            if name not in theirs or not torch.equal(tensor, theirs[name]):
                self.refuse(
                    f"gives {name} other values from the same seed; draw them with PyTorch's generator"
                )

    def _state(self) -> dict[str, Any]:
        return self.module.state_dict(keep_vars=True) | dict(self.module.named_buffers())

    def _numbers(self) -> dict[str, Any]:
        """The attributes that hold a number, or a tensor of one number."""
        return {
            f"{path}.{name}".lstrip("."): value.item() if isinstance(value, Tensor) else value
            for path, part in self.module.named_modules()
            for name, value in vars(part).items()
            if isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1)
        }

    def _generator_state(self) -> Tensor:
        of_device = getattr(torch.get_device_module(self.device), "get_rng_state", torch.get_rng_state)
        return torch.cat([torch.get_rng_state(), of_device()])


def is_close(found: Tensor, expected: Tensor) -> bool:
    return found.shape == expected.shape and not (found - expected).norm() > _ROUNDING * expected.norm()
