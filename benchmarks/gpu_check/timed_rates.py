"""Measures the rates of `plan`'s model of a cluster, in the units of its GPU file.

Alone it measures one GPU. As one of several ranks, it measures the links between a node's GPUs.
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

from benchmarks.fused_op import median_seconds, seconds_per_call
from megadeep.description.kernels import ATTENTION_BACKWARD
from megadeep.ops import compat
from megadeep.runtime.device import peak_flops
from megadeep.runtime.launch import Launch
from megadeep.runtime.process_group import join_world
from megadeep.runtime.torch_settings import torch_settings
from megadeep.world import World

BF16, FP32 = torch.bfloat16, torch.float32
Step = Callable[[], Any]
Work = tuple[Step, float]  # with its FLOPs or bytes


def gemm(draw: Callable[..., torch.Tensor], rows: int, inputs: int, outputs: int, dtype: torch.dtype) -> Work:
    """On random values: zeros would draw less power, and run at a higher clock."""
    x, weight = draw(rows, inputs).to(dtype), draw(outputs, inputs).to(dtype)
    step: Step = partial(F.linear, x, weight)
    if dtype == torch.float8_e4m3fn:
        step = partial(compat.scaled_mm, x, draw(rows, 1).exp(), weight, draw(outputs, 1).exp(), None)
    return step, 2 * rows * inputs * outputs


def attention(draw: Callable[..., torch.Tensor], length: int, heads: int, width: int) -> Work:
    """Both passes, with the FLOPs that `plan` counts for them."""
    *inputs, upstream = (draw(1, length, heads, width).to(BF16).transpose(1, 2) for _ in range(4))
    leaves = [each.requires_grad_() for each in inputs]

    def step() -> None:
        torch.autograd.grad(F.scaled_dot_product_attention(*leaves, is_causal=True), leaves, upstream)

    return step, (1 + ATTENTION_BACKWARD) * 2 * length**2 * heads * width


def of_one_gpu(device: torch.device, side: int, samples: int) -> dict[str, Any]:
    """The sizes are those of a micro-batch of `side` tokens."""
    draw = partial(torch.randn, device=device)

    def rate(work: Work, unit: float, kernel: str = "auto") -> float:
        with torch_settings(False, kernel):
            return float(f"{work[1] / median_seconds({'': work[0]}, samples, device)[''] / unit:.4g}")

    # These are far larger than the L2 cache.
    stream, copy, branch = draw(side, 4 * side), draw(side, 4 * side), draw(side, 4 * side).to(BF16)
    pinned, heads = torch.zeros(stream.shape).pin_memory(), max(1, side // 256)
    has_fp8, peak = not compat.why_no_scaled_mm(device), peak_flops(device, BF16)
    return {
        "peak_tflops": peak and peak / 1e12,
        "gemm_tflops": rate(gemm(draw, side, side // 2, 2 * side, BF16), 1e12),
        "narrow_gemm_tflops": rate(gemm(draw, 2 * side, 3 * side // 16, 3 * side // 4, BF16), 1e12),
        "fp8_gemm_tflops": rate(gemm(draw, side, side, 2 * side, torch.float8_e4m3fn), 1e12)
        if has_fp8
        else None,
        "attention_tflops": rate(attention(draw, side, heads, 128), 1e12),
        "narrow_attention_tflops": rate(attention(draw, side // 2, 4 * heads, 64), 1e12),
        "flash_attention_tflops": rate(attention(draw, side, heads, 128), 1e12, "flash"),
        "fp32_tflops": rate(gemm(draw, side, side // 2, side, FP32), 1e12),
        "vectorised_gb_per_second": rate((partial(torch.neg, stream, out=copy), 2 * stream.nbytes), 1e9),
        "strided_gb_per_second": rate((partial(copy.add_, branch), 2 * copy.nbytes + branch.nbytes), 1e9),
        "to_gpu_gb_per_second": rate((partial(copy.copy_, pinned, True), pinned.nbytes), 1e9),
        "to_host_gb_per_second": rate((partial(pinned.copy_, stream, True), pinned.nbytes), 1e9),
    }


def of_the_node(device: torch.device, side: int, samples: int, world: World) -> dict[str, Any]:
    """What each rank sends in an all-gather, over the slowest rank's time."""
    whole = torch.zeros(world.size, side * side, device=device)
    step = partial(compat.all_gather, whole.view(-1), whole[world.rank], None)
    seconds_per_call(step, 2, device)  # NCCL connects.
    world.barrier()
    seconds = max(world.all_gather(seconds_per_call(step, 2 * samples, device)))
    rate = (world.size - 1) * whole[0].nbytes / seconds / 1e9
    return {"gpus_per_node": world.size, "node_link_gb_per_second": float(f"{rate:.4g}")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the file for the rates, as JSON")
    for name, default in {"side": 4096, "samples": 5, "rank": 0, "ranks": 1, "port": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()
    torch.cuda.set_device(device := torch.device("cuda", given.rank))
    if given.ranks == 1:
        rates = of_one_gpu(device, given.side, given.samples)
    else:
        launch = Launch(given.rank, given.ranks, given.rank, given.ranks, "127.0.0.1", given.port)
        rates = of_the_node(device, given.side, given.samples, join_world(launch, device))
        dist.destroy_process_group()
    if given.rank == 0:
        given.out.write_text(json.dumps(rates))


if __name__ == "__main__":
    main()
