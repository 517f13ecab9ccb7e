"""The part that writes OUT/gpu.json, for `megadeep plan --gpu`."""

import json

from benchmarks.gpu_check.part import Part, Skipped
from benchmarks.ports import free_port


def rates(part: Part) -> None:
    host, measured, file = part.options.host, part.scratch / "rates.json", part.out.parent / "gpu.json"
    if float(host.architecture) < 8:
        raise Skipped("plan's rates are for bf16, which needs sm_80 or newer")
    command = "-m", "benchmarks.gpu_check.timed_rates", measured, *part.options.sizes.rate_arguments
    part.run("one-gpu", *command)
    part.figures |= json.loads(measured.read_text())
    if host.gpus > 1:
        meeting = f"--ranks={host.gpus}", f"--port={free_port()}"
        part.wait(*(part.start(f"rank-{n}", *command, *meeting, f"--rank={n}") for n in range(host.gpus)))
        part.figures |= json.loads(measured.read_text())
    # One host cannot measure the network. The key is there for the user to fill in.
    unknown = dict.fromkeys(("gpus_per_node", "node_link_gb_per_second", "network_gb_per_second"))
    whole = {"name": host.gpu, "memory_gb": host.gpu_memory / 1e9} | unknown | part.figures
    file.write_text(json.dumps(whole, indent=2) + "\n")
    words = "-m", "megadeep", "plan", "tiny", "model.vocab_size=256", f"--gpu={file}", "--json"
    part.figures["plan --gpu gpu.json uses"] = json.loads(part.run("plan", *words))["gpu"]["basis"]
