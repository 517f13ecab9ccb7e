"""`train.profile`: a trace of chosen steps, and how their time divides."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from megadeep.checkpoint.files import named_failure
from megadeep.monitor.time_shares import STEP, time_shares
from megadeep.parallel.world import World
from megadeep.runtime.console import Console
from megadeep.train.run_folder import RunFolder

_MOST_ROWS = 16


@dataclass(frozen=True)
class Profiler:
    steps: Sequence[int]
    folder: RunFolder
    device: torch.device
    world: World
    console: Console

    @contextmanager
    def tracing(self, step: int) -> Iterator[None]:
        if step not in self.steps:
            yield
            return
        on_gpu = self.device.type == "cuda"
        with profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]) as trace:
            self.world.barrier()  # Else one rank's slow start would show as the others' wait.
            with record_function(STEP):
                yield
        path = self.folder.path / "profile" / f"step-{step}-rank-{self.world.rank}.json"
        with named_failure("write", path):
            path.parent.mkdir(exist_ok=True)
            trace.export_chrome_trace(str(path))
            shares = time_shares(json.loads(path.read_bytes())["traceEvents"])
        if ranks := self.world.gather(shares):
            self.folder.event("profile", step, seconds=ranks)
            self.console.say(f"step {step} is traced in {path.parent}; tracing slows it\n{_table(ranks)}")


def _table(ranks: list[dict[str, float]]) -> str:
    lines = ["rank  seconds  " + "  ".join(ranks[0])]
    for rank, shares in list(enumerate(ranks))[:: -(-len(ranks) // _MOST_ROWS)]:
        total = sum(shares.values())
        cells = [f"{seconds / total:>{len(part)}.0%}" for part, seconds in shares.items()]
        lines.append("  ".join([f"{rank:>4}", f"{total:>7.3f}", *cells]))
    return "\n".join(lines)
