"""The options and the training loop that both examples use."""

import argparse
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from blocks import HEADS
from fashion_mnist import DEBIAN_FOLDER, Split
from torch import Tensor, nn

from megadeep.nn import parameter_groups

WARMUP_SHARE = 0.1
TEST_BATCH = 500


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_options(description: str | None, layers: int, steps: int, batch: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    rules = ("deepnorm", "deepnorm-skip", "post-ln", "pre-ln")
    parser.add_argument("--rule", choices=rules, default="deepnorm", help="the residual rule")
    parser.add_argument("--layers", type=positive, default=layers, help="in each stack")
    parser.add_argument("--width", type=positive, default=32, help="of the residual stream")
    parser.add_argument("--patch", type=int, choices=(2, 4, 7, 14), default=14, help="side in pixels")
    parser.add_argument("--steps", type=positive, default=steps, help="optimizer steps")
    parser.add_argument("--batch", type=positive, default=batch, help="images per step")
    parser.add_argument("--lr", type=float, default=2e-2, help="the peak learning rate")
    parser.add_argument("--seed", type=int, default=0, help="of the weights and the batches")
    parser.add_argument("--data", type=Path, default=DEBIAN_FOLDER, help="holds the four idx files")
    options = parser.parse_args()
    if options.width % HEADS:
        parser.error(f"--width {options.width} must be a multiple of the {HEADS} heads")
    if not 0 < options.lr < math.inf:
        parser.error(f"--lr {options.lr} must be positive and finite")
    return options


def train(
    model: nn.Module, loss_of: Callable[[Tensor, Tensor], Tensor], data: Split, options: argparse.Namespace
) -> None:
    """AdamW, with a linear warm-up and a linear decay."""
    steps = options.steps
    optimizer = torch.optim.AdamW(parameter_groups(model, options.lr), betas=(0.9, 0.98), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda done: min((done + 1) / (WARMUP_SHARE * steps), 1 - done / steps)
    )
    batches = _shuffled_batches(len(data.labels), options.batch)
    for step in range(1, steps + 1):
        chosen = next(batches)
        loss = loss_of(data.images[chosen], data.labels[chosen])
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        schedule.step()
        if step % 50 == 0 or step == steps:
            print(f"step {step:4}  loss {loss.item():.3f}  {time.process_time():.0f} CPU seconds", flush=True)
    model.eval()


def _shuffled_batches(count: int, batch: int) -> Iterator[Tensor]:
    while True:
        yield from torch.randperm(count).split(batch)
