"""The part for long sequences: windows, the chunked head, and the transports between context ranks."""

import json

from benchmarks.gpu_check.layouts import compare_layouts
from benchmarks.gpu_check.part import Part, Skipped
from benchmarks.ports import free_port
from benchmarks.runs import Settings

# Two ranks cannot share three heads, so the full layers take `keys`, and the others `window`.
COMPARED = {"model.heads": 3, "model.head_dim": 16, "model.window": 2, "model.full_attention_every": 2}
LAYOUTS: dict[str, Settings] = {"context-2": {"parallel.context": 2, "train.precision": "bf16"}}


def long_context(part: Part) -> None:
    host = part.options.host
    if float(host.architecture) < 8:
        raise Skipped("FlashAttention needs sm_80 or newer")
    figures = part.scratch / "figures.json"  # NCCL may print to the standard output.
    command = "-m", "benchmarks.gpu_check.long_attention", figures, *part.options.sizes.long_arguments
    part.run("one-gpu", *command)
    part.figures |= json.loads(figures.read_text())
    if (ranks := max(size for size in (1, 2, 4, 8) if size <= host.gpus)) == 1:
        part.figures["transports"] = "need 2 GPUs"
        return
    meeting = f"--ranks={ranks}", f"--port={free_port()}"
    part.wait(*(part.start(f"rank-{rank}", *command, *meeting, f"--rank={rank}") for rank in range(ranks)))
    part.figures |= json.loads(figures.read_text())
    figures.unlink()
    compare_layouts(part, COMPARED, LAYOUTS)
