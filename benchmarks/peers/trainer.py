"""Trains one peer without end, and logs each step as megadeep does. `benchmarks/speed.py` starts it."""

import gc
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.peers import megatron_model, plain, sharded, torchscale_model, transformers_model
from benchmarks.peers.shape import RATE, SHAPES, Shape
from megadeep.data.text.builtin import python_docs

Step = Callable[[Tensor, Tensor], float]
_SHARDED = {"FSDP2": sharded.fsdp2, "ZeRO-3": sharded.zero3}


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def updater(model: nn.Module) -> Callable[[], None]:
    """Clipping and fused AdamW, on fp32 masters where the model's weights are narrower."""
    weights = list(model.parameters())
    masters = weights if weights[0].dtype == torch.float32 else [w.detach().float() for w in weights]
    adam = torch.optim.AdamW(masters, lr=RATE, betas=(0.9, 0.98), fused=True)

    @torch.no_grad()
    def update() -> None:
        for master, weight in zip(masters, weights, strict=True) if masters is not weights else ():
            master.grad, weight.grad = weight.grad.float(), None
        square = nn.utils.get_total_norm([master.grad for master in masters], foreach=True).square()
        dist.all_reduce(square)
        nn.utils.clip_grads_with_norm_(masters, 1.0, square.sqrt(), foreach=True)
        adam.step()
        adam.zero_grad()
        if masters is not weights:
            torch._foreach_copy_(weights, masters)

    return update


def whole_batch(model: nn.Module, loss_of: Callable[[Tensor, Tensor], Tensor]) -> Step:
    update = updater(model)

    def step(inputs: Tensor, targets: Tensor) -> float:
        (loss := loss_of(inputs, targets)).backward()
        update()
        return loss.item()

    return step


def pipelined(shape: Shape, dtype: torch.dtype, device: torch.device) -> Step:
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    rank = dist.get_rank()
    model = plain.Decoder(shape, dtype, device, compiled=True, stage=rank).to(device)
    schedule = Schedule1F1B(PipelineStage(model, rank, 2, device), shape.batch, cross_entropy)
    update = updater(model)

    def step(inputs: Tensor, targets: Tensor) -> float:
        losses: list[Tensor] = []
        schedule.step(target=targets, losses=losses) if rank else schedule.step(inputs)
        dist.all_reduce(model.tokens.grad)
        update()
        return sum(loss.item() for loss in losses) / shape.batch

    return step


def build(peer: str, shape: Shape, dtype: torch.dtype, device: torch.device) -> Step:
    if peer == "pipelining":
        return pipelined(shape, dtype, device)
    if (name := peer.removesuffix(", compiled")) in _SHARDED:
        return _SHARDED[name](shape, dtype, device, compiled=name != peer)
    if peer == "megatron-core":
        model = megatron_model.build(shape, dtype, device)
        places = torch.arange(shape.length, device=device).expand(shape.batch, -1)
        hidden = torch.ones(1, 1, shape.length, shape.length, dtype=torch.bool, device=device).triu(1)
        return whole_batch(model, lambda x, y: model(x, places, hidden, labels=y).mean())
    if peer == "torchscale":
        model = torchscale_model.Decoder(shape, dtype).to(device)
    elif peer.startswith("transformers:"):
        model = transformers_model.Decoder(shape, dtype, peer.partition(":")[2]).to(device)
    else:
        model = plain.Decoder(shape, dtype, device, compiled=peer == "compiled").to(device)
    return whole_batch(model, lambda x, y: cross_entropy(model(x), y))


def main(peer: str, shape_name: str, precision: str, device_type: str, folder: str) -> None:
    rank, shape = int(os.environ["RANK"]), SHAPES[shape_name]
    device = torch.device("cuda", rank) if device_type == "cuda" else torch.device("cpu")
    if device_type == "cuda":
        torch.cuda.set_device(device)
    elif int(os.environ["WORLD_SIZE"]) > 1:  # As megadeep does, to keep gloo's threads from spinning.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    dist.init_process_group("nccl" if device_type == "cuda" else "gloo")
    torch.manual_seed(0)
    step = build(peer, shape, {"fp32": torch.float32, "bf16": torch.bfloat16}[precision], device)
    rows = torch.tensor(list("".join(python_docs()).encode()), device=device).unfold(0, shape.length + 1, 97)
    order = torch.Generator().manual_seed(0)
    gc.freeze()
    with open(
        Path(folder, "metrics.jsonl") if rank == dist.get_world_size() - 1 else os.devnull, "w", 1
    ) as log:
        while True:
            batch, began = (
                rows[torch.randint(len(rows), (shape.batch,), generator=order)],
                time.perf_counter(),
            )
            loss = step(batch[:, :-1].contiguous(), batch[:, 1:].contiguous())
            print(json.dumps({"loss": loss, "step_seconds": time.perf_counter() - began}), file=log)


if __name__ == "__main__":
    main(*sys.argv[1:])
