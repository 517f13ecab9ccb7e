"""Users' optimizers and schedules, sound and unsound."""

import math
import random

import torch

import megadeep
from tests.model import own_classes

Lion = own_classes.Lion


class Muon(megadeep.Optimizer):
    """From docs/optimizers.md, with nothing of megadeep's but the interface."""

    state, whole_matrices = ("velocity",), True

    def update(self, weight, grad, state, *, lr, weight_decay, step):
        mu = self.config.momentum
        state["velocity"] = mu * state["velocity"] + (1 - mu) * grad
        x = mu * state["velocity"] + (1 - mu) * grad
        x = x / x.norm().clamp(min=1e-15)
        for _ in range(5):
            gram = x @ x.T
            x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
        weight.mul_(1 - lr * weight_decay).sub_(x, alpha=lr * 0.2 * math.sqrt(max(weight.shape)))


class NumbersRows(megadeep.Optimizer):
    """Shows which way round it gets a matrix, and which step it is told."""

    state, whole_matrices = ("row", "step"), True

    def update(self, weight, grad, state, *, lr, weight_decay, step):
        weight.view(-1).sub_(grad.view(-1), alpha=lr)
        state["row"].copy_(torch.arange(len(weight), device=weight.device)[:, None])
        state["step"].fill_(step)


class Drifts(megadeep.Optimizer):
    """It would move the padding too."""

    def update(self, weight, grad, state, *, lr, weight_decay, step):
        weight.add_(lr)


def _descent_but(name, change, **attributes):
    def update(self, weight, grad, state, *, lr, weight_decay, step):
        weight.sub_(change(self, grad, state, step), alpha=lr)

    globals()[name] = type(name, (megadeep.Optimizer,), {"update": update, **attributes})


_CALLS = []
_descent_but("Normalises", lambda self, grad, state, step: grad / grad.norm().clamp(min=1e-9))
_descent_but("ClipsLate", lambda self, grad, state, step: grad - grad.mean() * (step >= 100))
_descent_but("Counts", lambda self, grad, state, step: (setattr(self, "calls", step), grad)[1])
_descent_but("Remembers", lambda self, grad, state, step: (_CALLS.append(1), grad / len(_CALLS))[1])
_descent_but("Noisy", lambda self, grad, state, step: grad + 1e-3 * torch.randn_like(grad))
_descent_but("Dice", lambda self, grad, state, step: grad * random.random(), whole_matrices=True)
_descent_but("Divides", lambda self, grad, state, step: grad / grad.abs())
_descent_but("Idle", lambda self, grad, state, step: 0 * grad)
_descent_but("Undeclared", lambda self, grad, state, step: state.setdefault("m", grad))
_descent_but("Square", lambda self, grad, state, step: grad @ grad, whole_matrices=True)
_descent_but("NoComma", None, state="momentum")
_descent_but("Reserved", None, state=("weight",))
_descent_but("NeedsOption", None, __init__=lambda self, config: config.options["beta"])


def steps_down(step, steps):
    return 1.0 if step <= steps // 2 else 0.3


def negative_at_last(step, steps):
    return 0.9 - step / steps


def dice(step, steps):
    return random.random()


def one_argument(step):
    return 1.0
