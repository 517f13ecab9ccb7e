"""The memory that an export takes, and `generate` beside `transformers` on the exported model.

python -m benchmarks.inference

tests/run.sh installs transformers.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.runs import MEGADEEP, events, print_table, train
from megadeep.text import byte_size

MODELS = {
    "200 × 64": {"model.layers": 200, "model.hidden": 64, "model.heads": 4},
    "64 × 768, 50,000 ids": {
        "model.layers": 64,
        "model.hidden": 768,
        "model.heads": 12,
        "model.vocab_size": 50_000,
    },
}
PROMPT, NEW_TOKENS, ROUNDS = "The deeper the network, the more", 32, 3
TIME_TRANSFORMERS = """
import json, sys, time, transformers
folder, prompt, count = sys.argv[1:]
model = transformers.AutoModelForCausalLM.from_pretrained(folder, use_kernels=False)
given = transformers.AutoTokenizer.from_pretrained(folder)(prompt, return_tensors="pt")
model.generate(**given, max_new_tokens=2)
began = time.perf_counter()
ids = model.generate(**given, max_new_tokens=int(count))[0, given["input_ids"].shape[1] :].tolist()
print(json.dumps({"ids": ids, "seconds": time.perf_counter() - began}))
"""


def peak_of(command: list[str]) -> int:
    job = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(job.pid, 0)
    if status:
        sys.exit(f"{command} failed")
    return usage.ru_maxrss * 1024


def tokens_per_second(run: Path, export: Path) -> list[float]:
    greedy = [
        "--prompt",
        PROMPT,
        "--temperature=0",
        f"--max-new-tokens={NEW_TOKENS}",
        "--device=cpu",
        "--json",
    ]
    beside = os.environ | {"PYTHONPATH": f"{sys.prefix}/transformers"}
    commands = [
        ([*MEGADEEP, "generate", run, *greedy], os.environ),
        ([sys.executable, "-c", TIME_TRANSFORMERS, export, PROMPT, str(NEW_TOKENS)], beside),
    ]
    rounds = [
        [json.loads(subprocess.check_output(c, env=env, stderr=subprocess.DEVNULL)) for c, env in commands]
        for _ in range(ROUNDS)
    ]
    assert all(ours["ids"] == theirs["ids"] for ours, theirs in rounds)
    return [
        statistics.median(len(r["ids"]) / r["seconds"] for r in side) for side in zip(*rounds, strict=True)
    ]


def main() -> None:
    rows = []
    for name, settings in MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            run, export = Path(folder, "run"), Path(folder, "export")
            train(run, settings | {"train.steps": 0, "data.seq_len": 128, "model.tie_embeddings": False})
            peak = peak_of([*MEGADEEP, "export", str(run), str(export), "--format=hf", "--no-check"])
            ours, theirs = tokens_per_second(run, export)
            size = f"{events(run, 'start')[0]['parameters'] / 1e6:.0f}M"
        rows.append([name, size, byte_size(peak), f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}"])
    print_table(["layers × hidden", "parameters", "export's peak", "tokens/s", "transformers", "ratio"], rows)


if __name__ == "__main__":
    main()
