"""What four residual streams cost: the fused op beside PyTorch's, and a training step beside one stream's.

    python -m benchmarks.streams [--device cuda] [--tokens 4096] [--widths 1024] [--shapes wide] [--json]

The op is timed as a layer calls it, forward and backward, in bf16. Results are checked before they are timed.
"""

import argparse
import json
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.elementwise import Step, seconds_if_equal
from benchmarks.fused_op import format_speedups, speedups
from benchmarks.peers.shape import SHAPES
from benchmarks.speed import ours, settings_of
from benchmarks.turns import take_turns
from megadeep import ops
from megadeep.ops.backends import Backend, backend_for
from megadeep.ops.native import with_index
from megadeep.ops.streams.formulas import Mixing, StreamSettings, Write

STREAMS, SETTINGS = 4, StreamSettings(rms=True, alpha=2.0, eps=1e-5, dtype=torch.bfloat16)


def layer(backend: Backend, tokens: int, width: int, compiled: bool) -> Step:
    """A layer's three calls. Each branch hands its input back, where no compiler can see through it."""
    generator = torch.Generator().manual_seed(0)

    def leaf(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(backend.device).requires_grad_()

    x, upstream = leaf(tokens, STREAMS, width), leaf(tokens, STREAMS, width).detach()
    reads = [Mixing(leaf(STREAMS), None, None) for _ in range(2)]
    writes = [Mixing(leaf(STREAMS), leaf(STREAMS * width), None) for _ in range(2)]
    gains = [mixing.weight for mixing in writes if mixing.weight is not None]
    for parameter in (*gains, *(mixing.shares for mixing in reads + writes)):
        parameter.grad = torch.zeros_like(parameter)

    def through(x: Tensor) -> Tensor:
        x, mixed, trail = backend.mix_streams(x, None, reads[0], SETTINGS, None)
        for write, read in zip(writes, (reads[1], None), strict=True):
            assert mixed is not None
            branch = _opaque_copy(mixed.to(SETTINGS.dtype))
            x, mixed, trail = backend.mix_streams(x, Write(write, branch), read, SETTINGS, trail)
        return x

    run = torch.compile(through, fullgraph=True, dynamic=False) if compiled else through

    def step() -> tuple[Any, ...]:
        x.grad = None
        (out := run(x)).backward(upstream)
        return out, x.grad, *(gain.grad for gain in gains)

    return step


@torch.library.custom_op("megadeep_benchmarks::copy", mutates_args=())
def _opaque_copy(x: Tensor) -> Tensor:
    return x.clone()


_opaque_copy.register_fake(torch.empty_like)
_opaque_copy.register_autograd(lambda _, grad: _opaque_copy(grad))


def op_seconds(width: int, arguments: argparse.Namespace) -> dict[str, float]:
    native, plain = (backend_for(arguments.device, kind) for kind in ("native", "torch"))
    build = partial(layer, tokens=arguments.tokens, width=width)
    steps = {"fused": build(native, compiled=False), "torch": build(plain, compiled=False)}
    if not arguments.no_compile:
        steps["compile"] = build(plain, compiled=True)
    return seconds_if_equal("the fused op", steps, arguments)


def step_seconds(shape: str, arguments: argparse.Namespace) -> dict[int, float]:
    settings = settings_of(shape, "bf16") | {"run.device": arguments.device.type}
    with tempfile.TemporaryDirectory() as folder:
        runs = {n: ours(str(n), Path(folder, str(n)), settings | {"model.streams": n}) for n in (1, STREAMS)}
        take_turns(list(runs.values()), rounds=arguments.samples, steps=2)
    return {streams: run.median for streams, run in runs.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--widths", type=int, nargs="*", default=[64, 1024])
    parser.add_argument("--shapes", nargs="*", choices=SHAPES, default=["wide", "wide-modern"])
    parser.add_argument("--samples", type=int, default=5)
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    device = arguments.device = with_index(arguments.device)
    status = ops.check_kernels(device, 64, torch.bfloat16, "native", streams=STREAMS)
    if status.backend != "native":
        raise SystemExit(status.reason)
    of_op = {width: op_seconds(width, arguments) for width in arguments.widths}
    of_step = {shape: step_seconds(shape, arguments) for shape in arguments.shapes}
    if arguments.json:
        print(json.dumps({"setup": status.reason, "op_seconds": of_op, "step_seconds": of_step}, indent=2))
        return
    print(status.reason)
    for width, seconds in of_op.items():
        print(
            f"op at width {width:<6} {seconds['fused'] * 1e3:9.3f} ms  {format_speedups(speedups(seconds))}"
        )
    for shape, by_streams in of_step.items():
        one, several = by_streams.values()
        print(f"{shape} step: {one:.3f} s, and {several:.3f} s with {STREAMS} streams ({several / one:.2f}×)")


if __name__ == "__main__":
    main()
