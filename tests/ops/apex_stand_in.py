"""A CPU stand-in with the signatures and the state layout of NVIDIA Apex's FusedAdam and fused norms."""

import contextlib
import sys

import torch
import torch.nn.functional as F

from megadeep import ops

PYPI_APEX = {"apex/__init__.py": "raise AssertionError('the unrelated package was imported')"}
NVIDIA_APEX = {
    "amp_C.py": "",
    "fused_layer_norm_cuda.py": "",
    "apex/__init__.py": "",
    "apex/optimizers/__init__.py": f"from {__name__} import FusedAdam",
    "apex/normalization/__init__.py": "",
    "apex/normalization/fused_layer_norm.py": (
        f"from {__name__} import fused_layer_norm_affine, fused_rms_norm_affine"
    ),
}


@contextlib.contextmanager
def installed(files, folder, monkeypatch, *, with_gpu=True):
    """Makes `files` importable, in front of any real Apex."""
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)

    def forget():
        ops.apex_status.cache_clear()
        names = [
            name for name in sys.modules if name.split(".")[0] in ("apex", "amp_C", "fused_layer_norm_cuda")
        ]
        return {name: sys.modules.pop(name) for name in names}

    real_modules = forget()
    try:
        with monkeypatch.context() as patch:
            patch.syspath_prepend(folder)
            # Only for the verdict, which is cached: PyTorch's optimizers must not think that there is a GPU.
            with monkeypatch.context() as briefly:
                briefly.setattr(torch.cuda, "is_available", lambda: with_gpu)
                ops.apex_status()
            yield
    finally:
        forget()
        sys.modules.update(real_modules)


class FusedAdam(torch.optim.Optimizer):
    def __init__(
        self,
        params,
        lr=1e-3,
        bias_correction=True,
        betas=(0.9, 0.999),
        eps=1e-8,
        adam_w_mode=True,
        weight_decay=0.0,
        amsgrad=False,
        set_grad_none=True,
    ):
        assert bias_correction and adam_w_mode and not amsgrad
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    def zero_grad(self):
        super().zero_grad()

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            step = group["step"] = group.get("step", 0) + 1
            beta1, beta2 = group["betas"]
            for param in group["params"]:
                state = self.state[param]
                if len(state) == 0:
                    state.update(exp_avg=torch.zeros_like(param), exp_avg_sq=torch.zeros_like(param))
                mean = state["exp_avg"].lerp_(param.grad, 1 - beta1) / (1 - beta1**step)
                square = state["exp_avg_sq"].lerp_(param.grad**2, 1 - beta2) / (1 - beta2**step)
                param -= group["lr"] * (mean / (square.sqrt() + group["eps"]) + group["weight_decay"] * param)


def fused_layer_norm_affine(input, weight, bias, normalized_shape, eps=1e-6, memory_efficient=False):
    input, weight, bias = _as_apex_takes_them(input, weight, bias)
    return F.layer_norm(input, normalized_shape, weight, bias, eps)


def fused_rms_norm_affine(input, weight, normalized_shape, eps=1e-6, memory_efficient=False):
    input, weight = _as_apex_takes_them(input, weight)
    return F.rms_norm(input, normalized_shape, weight, eps)


def _as_apex_takes_them(*tensors):
    """Rounded if autocast is on, all present, and of one dtype."""
    if torch.is_autocast_enabled("cpu"):
        tensors = [tensor.to(torch.get_autocast_dtype("cpu")) for tensor in tensors]
    assert len({tensor.dtype for tensor in tensors}) == 1
    return tensors
