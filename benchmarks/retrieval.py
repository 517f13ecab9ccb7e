"""Whether a phase at 4,096 tokens teaches a model, trained at 256, to find a key anywhere in 4,096.

    python -m benchmarks.retrieval [--seeds 0 1 2] [--out runs/retrieval]

Each example is English text without digits, in which one sentence gives a key of four digits. The model must
repeat the key at the end. The control trains for as many steps and tokens, but stays at 256.
"""

import argparse
import json
import random
import re
from pathlib import Path
from pydoc_data.topics import topics

import torch

import megadeep
from benchmarks.runs import Settings, print_table, train

SHORT, LONG, DIGITS, PLACES, TRIALS = 256, 4096, 4, 8, 25
SHORT_STEPS, LONG_STEPS, TOKENS_A_STEP = 800, 150, 16384
PROSE = re.sub("[^a-z]+", " ", " ".join(topics.values()).lower())
MODEL: Settings = {"model.layers": 3, "model.hidden": 64, "model.heads": 2, "run.device": "cpu"}


def example(length: int, place: float, pick: random.Random) -> dict[str, str]:
    """It fills a sequence. `place` is from 0, for a key at the start, to 1."""
    key = "".join(pick.sample("0123456789", DIGITS))
    planted, question = f" The key is {key}. ", " The key is "
    room = length - len(planted) - len(question) - DIGITS - 1
    start, cut = pick.randrange(len(PROSE) - room), round(place * room)
    text = PROSE[start : start + room]
    return {"prompt": text[:cut] + planted + text[cut:] + question, "completion": key}


def write_examples(path: Path, length: int, count: int) -> Path:
    pick = random.Random(length)
    path.write_text("".join(json.dumps(example(length, pick.random(), pick)) + "\n" for _ in range(count)))
    return path


@torch.no_grad()
def shares_found(run: Path, length: int) -> list[float]:
    """For each eighth of the text, the share of new keys of which every digit is the model's likeliest."""
    model, pick, shares = megadeep.load(run), random.Random(-1), []
    for part in range(PLACES):
        found = 0
        for _ in range(TRIALS):
            asked = example(length, (part + pick.random()) / PLACES, pick)
            ids = torch.tensor([list((asked["prompt"] + asked["completion"]).encode())])
            found += torch.equal(model(ids[:, :-1])[0, -DIGITS:].argmax(dim=1), ids[0, -DIGITS:])
        shares.append(found / TRIALS)
    return shares


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("runs/retrieval"), help="a second start resumes")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    short = write_examples(args.out / "short.jsonl", SHORT, 20_000)
    long = write_examples(args.out / "long.jsonl", LONG, LONG_STEPS * TOKENS_A_STEP // LONG)
    first = MODEL | {"data.train": short, "data.valid": 0, "data.seq_len": SHORT, "parallel.data": 2}
    first |= {"train.global_batch": 16, "train.micro_batch": 8, "train.steps": SHORT_STEPS + LONG_STEPS}
    longer = {"data.train": long, "data.seq_len": LONG, "parallel.data": 1, "parallel.context": 2}
    longer |= {"train.global_batch": TOKENS_A_STEP // LONG, "train.micro_batch": 1}
    longer["model.rope_scaling"] = {"type": "yarn", "factor": LONG // SHORT, "original_length": SHORT}
    rows = []
    for seed in args.seeds:
        for name, last in (("phase", longer), ("control", {"train.global_batch": TOKENS_A_STEP // SHORT})):
            run, phases = args.out / f"{name}-{seed}", [{"after_step": SHORT_STEPS, "set": last}]
            train(run, first | {"run.seed": seed, "phases": phases}, "recommended", threads=1)
            near, far = shares_found(run, SHORT), shares_found(run, LONG)
            rows.append([f"{name}, seed {seed}", *(f"{each:.0%}" for each in (sum(near) / PLACES, *far))])
    places = [f"{part * LONG // PLACES:,}+" for part in range(PLACES)]
    print_table(["keys found", f"in {SHORT}", *places], rows)


if __name__ == "__main__":
    main()
