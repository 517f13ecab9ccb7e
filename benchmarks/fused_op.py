"""Times forward plus backward of the fused op beside eager PyTorch, torch.compile, Apex and a plain copy.

    python -m benchmarks.fused_op [--device cuda] [--rule skip] [--shapes 4096x1024 ...] [--json]

Every contender's results are checked before it is timed.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from megadeep import ops
from megadeep.rng import subkeys

ALPHA, EPS, RATE = 6.687403, 1e-5, 0.1
IN_CACHE = ["64x64", "256x512", "64x2048", "16x12288"]
OUT_OF_CACHE = ["262144x64", "4096x512", "4096x1024", "4096x2048", "4096x4096", "4096x8192", "2048x12288"]
FUSED_OPS = {"residual": ops.residual_norm_with_copy, "skip": ops.skip_norm_with_copy}
MIN_SAMPLE_SECONDS = 0.02

Step = Callable[[], object]
Forward = Callable[..., tuple[Tensor, ...]]


@dataclass(frozen=True)
class Workload:
    """`plain` is fp32 throughout. `training` adds a bias, dropout, a bf16 branch and the bf16 copy."""

    mode: str
    rule: str
    rows: int
    width: int

    @property
    def training(self) -> bool:
        return self.mode == "training"

    @property
    def in_summary(self) -> bool:
        return self.rows >= 4096 and 512 <= self.width <= 8192

    @property
    def bytes_moved(self) -> int:
        """What the fused op must read and write, forward and backward."""
        # x, out, grad_out, the saved tensor and grad_x; the residual rule also writes the saved tensor.
        streams = 6 if self.rule == "residual" else 5
        # The branch, its gradient, and in training the copy and its gradient. A plain skip reuses grad_out.
        branch_bytes = 4 * 2 if self.training else (8 if self.rule == "residual" else 4)
        return self.rows * self.width * (4 * streams + branch_bytes)


class Tensors:
    def __init__(self, workload: Workload, device: torch.device) -> None:
        torch.manual_seed(0)
        rows = partial(torch.randn, workload.rows, workload.width, device=device)
        parameter = partial(torch.randn, workload.width, device=device)
        self.inputs = [rows(), rows(), parameter(), parameter()]
        self.upstream = [rows()]
        self.dropout = None
        if workload.training:
            self.inputs[1] = self.inputs[1].bfloat16()
            self.inputs.append(parameter())
            self.upstream.append(rows().bfloat16())
            self.dropout = ops.Dropout(RATE, subkeys(0, torch.arange(workload.rows, device=device)), site=0)
        for tensor in self.inputs:
            tensor.requires_grad_()

    def forward_and_backward(self, forward: Forward) -> tuple[Tensor, ...]:
        outputs = forward(*self.inputs)[: len(self.upstream)]
        return *outputs, *torch.autograd.grad(outputs, self.inputs, self.upstream)


def pytorch_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias, EPS)


def unfused(
    rule: str, drop: Callable[[Tensor], Tensor], norm: Callable[..., Tensor] = pytorch_norm
) -> Forward:
    """The op as one would write it, with none of megadeep's argument checks."""

    def forward(
        x: Tensor, branch: Tensor, weight: Tensor, bias: Tensor, branch_bias: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        update = branch if branch_bias is None else drop(branch + branch_bias)
        if rule == "residual":
            out = norm(ALPHA * x + update, weight, bias)
        else:
            out = ALPHA * norm(x, weight, bias) + update
        return (out,) if branch_bias is None else (out, out.to(branch.dtype))

    return forward


def fused(rule: str, dropout: ops.Dropout | None) -> Forward:
    op = FUSED_OPS[rule]

    def forward(
        x: Tensor, branch: Tensor, weight: Tensor, bias: Tensor, branch_bias: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        return op(
            x, branch, weight, bias, ALPHA, EPS, branch_bias=branch_bias, dropout=dropout, kernels="native"
        )

    return forward


def check(name: str, found: tuple[Tensor, ...], expected: tuple[Tensor, ...]) -> None:
    for got, want in zip(found, expected, strict=True):
        tolerance = 2**-7 if want.dtype == torch.bfloat16 else 1e-4
        error = (got - want).abs().max().item()
        if not error <= tolerance * want.abs().max().item():
            raise SystemExit(
                f"{name} is off by {error:.3g} in a {tuple(want.shape)} result; nothing was timed"
            )


def checked_steps(workload: Workload, device: torch.device, with_compile: bool) -> dict[str, Step]:
    tensors = Tensors(workload, device)
    same_mask = partial(ops.apply_dropout, dropout=tensors.dropout)
    forwards = {"fused": fused(workload.rule, tensors.dropout), "eager": unfused(workload.rule, same_mask)}
    if with_compile:
        torch.compiler.reset()
        forwards["compile"] = torch.compile(forwards["eager"], fullgraph=True, dynamic=False)
    if device.type == "cuda" and ops.apex_status()[0]:
        forwards["apex"] = unfused(workload.rule, same_mask, partial(ops.plain_norm, eps=EPS))

    expected = tensors.forward_and_backward(forwards["eager"])
    for name, forward in forwards.items():
        check(name, tensors.forward_and_backward(forward), expected)
    if workload.training:
        # The code checked as "eager", with PyTorch's own random mask, which nothing can be compared with.
        forwards["eager F.dropout"] = unfused(workload.rule, partial(F.dropout, p=RATE))
    return {name: partial(tensors.forward_and_backward, forward) for name, forward in forwards.items()}


def copy_steps(workload: Workload, device: torch.device) -> dict[str, Step]:
    """As many bytes as the op moves, in four pieces: into memory that is reused, and into new tensors."""
    sources = [torch.ones(workload.bytes_moved // 32, device=device) for _ in range(4)]
    targets = [torch.zeros_like(source) for source in sources]
    return {
        "copy": lambda: [target.copy_(source) for target, source in zip(targets, sources, strict=True)],
        "clone": lambda: [source.clone() for source in sources],
    }


def seconds_per_call(step: Step, calls: int, device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    # Autograd's thread for a GPU frees a pass's tensors after the call returns, and aborts the process if
    # Python is exiting by then. Training also pays the hand-over to it once a pass, not once an op.
    with torch.autograd.set_multithreading_enabled(False):
        synchronize(device)
        start = time.perf_counter()
        for _ in range(calls):
            step()
        synchronize(device)
        return (time.perf_counter() - start) / calls


def median_seconds(steps: dict[str, Step], samples: int, device: torch.device) -> dict[str, float]:
    """The contenders take turns, so that a disturbance falls on all of them."""
    calls = {
        name: 1 + int(MIN_SAMPLE_SECONDS / seconds_per_call(step, 2, device)) for name, step in steps.items()
    }
    turns = [
        {name: seconds_per_call(step, calls[name], device) for name, step in steps.items()}
        for _ in range(samples)
    ]
    return {name: statistics.median(turn[name] for turn in turns) for name in steps}


def speedups(seconds: dict[str, float]) -> dict[str, float]:
    return {name: taken / seconds["fused"] for name, taken in seconds.items() if name != "fused"}


def summarize(results: dict[Workload, dict[str, float]]) -> dict[str, dict[str, float]]:
    """Geometric means of the speed-ups, by mode."""
    by_mode: dict[str, list[dict[str, float]]] = {}
    for workload, seconds in results.items():
        if workload.in_summary:
            by_mode.setdefault(workload.mode, []).append(speedups(seconds))
    return {
        mode: {name: statistics.geometric_mean(ratios[name] for ratios in rows) for name in rows[0]}
        for mode, rows in by_mode.items()
    }


def format_speedups(ratios: dict[str, float]) -> str:
    return "  ".join(f"{ratio:5.2f}× {name}" for name, ratio in ratios.items())


def format_result(workload: Workload, seconds: dict[str, float]) -> str:
    taken = seconds["fused"]
    shape = f"{workload.rows:6} × {workload.width:<5}"
    pace = f"{taken * 1e3:9.3f} ms {workload.bytes_moved / taken / 1e9:7.1f} GB/s"
    return f"{workload.mode:8} {shape} {pace}  {format_speedups(speedups(seconds))}"


def parse_shape(text: str) -> tuple[int, int]:
    rows, width = text.split("x")
    return int(rows), int(width)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    shapes = [parse_shape(shape) for shape in IN_CACHE + OUT_OF_CACHE]
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rule", choices=list(FUSED_OPS), default="residual")
    parser.add_argument("--modes", nargs="+", choices=["plain", "training"], default=["plain", "training"])
    parser.add_argument("--shapes", nargs="+", type=parse_shape, default=shapes, metavar="ROWSxWIDTH")
    parser.add_argument("--samples", type=int, default=9)
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--json", action="store_true")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    device = arguments.device
    status = ops.check_kernels(device, 64, torch.bfloat16, "native")
    if status.backend != "native":
        raise SystemExit(status.reason)
    hardware = (
        torch.cuda.get_device_name(device) if device.type == "cuda" else f"{torch.get_num_threads()} threads"
    )
    setup = f"{status.reason}; {hardware}; torch {torch.__version__}; {ops.apex_status()[1]}"
    if not arguments.json:
        print(setup)

    results = {}
    for mode in arguments.modes:
        for rows, width in arguments.shapes:
            workload = Workload(mode, arguments.rule, rows, width)
            steps = checked_steps(workload, device, not arguments.no_compile) | copy_steps(workload, device)
            seconds = results[workload] = median_seconds(steps, arguments.samples, device)
            del steps
            if not arguments.json:
                print(format_result(workload, seconds), flush=True)

    summary = summarize(results)
    if arguments.json:
        timings = [asdict(workload) | {"seconds": seconds} for workload, seconds in results.items()]
        print(json.dumps({"setup": setup, "timings": timings, "geometric_means": summary}, indent=2))
        return
    for mode, ratios in summary.items():
        print(f"{mode}, geometric mean at 4,096+ rows, widths 512–8,192: {format_speedups(ratios)}")


if __name__ == "__main__":
    main()
