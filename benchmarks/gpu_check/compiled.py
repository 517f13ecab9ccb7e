"""A config's decoder in compiled PyTorch, trained without end on one GPU. It logs as megadeep does.

python -m benchmarks.gpu_check.compiled CONFIG [key=value ...]
"""

import gc
import json
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F

from benchmarks.peers.plain import Decoder
from benchmarks.peers.shape import RATE, VOCABULARY, Shape
from megadeep import load_config


def main(name: str, *overrides: str) -> None:
    config, device = load_config(name, list(overrides)), torch.device("cuda", 0)
    model, train = config.model, config.train
    shape = Shape(model.layers, model.hidden, model.heads, train.micro_batch, config.data.seq_len)
    with device:
        decoder = Decoder(shape, torch.bfloat16, device, compiled=True)
        # Speed does not depend on the tokens.
        batches = torch.randint(VOCABULARY, (train.global_batch, shape.length + 1)).split(shape.batch)
    adam = torch.optim.AdamW(decoder.parameters(), lr=RATE, fused=True)

    def step() -> float:
        total = torch.zeros((), device=device)
        for batch in batches:
            logits = decoder(batch[:, :-1]).flatten(0, 1).float()
            loss = F.cross_entropy(logits, batch[:, 1:].flatten()) / len(batches)
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(decoder.parameters(), 1.0, foreach=True)
        adam.step()
        adam.zero_grad()
        return total.item()

    Path(config.run.dir).mkdir()
    with open(Path(config.run.dir, "metrics.jsonl"), "w", buffering=1) as log:
        while True:
            gc.freeze()
            began = time.perf_counter()
            line = {"loss": step(), "peak_memory": torch.cuda.max_memory_allocated()}
            line["tokens_per_second"] = train.global_batch * shape.length / (time.perf_counter() - began)
            print(json.dumps(line), file=log)


if __name__ == "__main__":
    main(*sys.argv[1:])
