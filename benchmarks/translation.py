"""Does a deep English-to-Spanish model, trained on two pipeline stages, read its source?

    apt-get install sword-text-web sword-text-sparv libsword-utils
    python -m benchmarks.translation [key=value…]

The verses are the World English Bible and the Reina-Valera of 1909, both in the public domain. The validation
loss is measured with the right sources and with shuffled ones, and the script fails unless the gap is clear.
"""

import argparse
import json
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import chdir
from pathlib import Path

import tokenizers
import torch
import yaml
from torch import Tensor

import megadeep
from megadeep import load_config
from megadeep.data import open_data

ENGLISH, SPANISH = "engWEB2015eb", "spaRV1909eb"
VOCABULARY = 2000
SEQ_LEN = 20
VALIDATION = 500
CLEAR_GAP_NATS = 0.1
CLEAR_GAP_STANDARD_ERRORS = 5

CONFIG = {
    "run": {"dir": "run"},
    "model": {
        "arch": "encoder-decoder",
        "encoder_layers": 18,
        "layers": 18,
        "hidden": 48,
        "heads": 2,
        "ffn_hidden": 96,
        "positions": "rope",
        "tie_embeddings": False,
    },
    "data": {
        "train": {"source": "train.en", "target": "train.es"},
        "valid": {"source": "valid.en", "target": "valid.es"},
        "tokenizer": "./tokenizer.json",
        "seq_len": SEQ_LEN,
    },
    "parallel": {"pipeline": 2},
    "train": {"steps": 500, "global_batch": 32, "micro_batch": 16, "label_smoothing": 0.1},
    # At Adam's usual eps, the encoder soon gives one output for every source. See docs/families.md.
    "optimizer": {"lr": 3e-2, "min_lr": 3e-3, "warmup_steps": 20, "eps": 1e-2, "depth_scaling": "none"},
}

Words = list[str]


def read_verses(module: str) -> dict[str, Words]:
    """Each verse's words and punctuation marks in lower case, by its reference. Verse 0 is a heading."""
    command = ["mod2imp", module, "-s"]
    printed = (
        subprocess.run(command, capture_output=True, encoding="utf-8") if shutil.which("mod2imp") else None
    )
    if printed is None or printed.returncode:
        sys.exit("the verses need Debian's sword-text-web, sword-text-sparv and libsword-utils")
    entries = (entry.partition("\n") for entry in printed.stdout.split("$$$"))
    return {
        reference: re.findall(r"\w+|[^\w\s]", text.lower())
        for reference, _, text in entries
        if re.search(r":[1-9]\d*$", reference)
    }


def short_pairs() -> list[tuple[Words, Words]]:
    """In a fixed random order. No English verse comes twice, so none is both trained and validated on."""
    english, spanish = read_verses(ENGLISH), read_verses(SPANISH)
    pairs = [(words, spanish[at]) for at, words in english.items() if words and spanish.get(at)]
    short = list({tuple(pair[0]): pair for pair in pairs if max(map(len, pair)) < SEQ_LEN}.values())
    random.Random(0).shuffle(short)
    print(f"{len(pairs):,} aligned verses; {len(short):,} distinct ones fit in {SEQ_LEN} tokens", flush=True)
    return short


def word_tokenizer(pairs: list[tuple[Words, Words]]) -> tokenizers.Tokenizer:
    counts = Counter(word for pair in pairs for side in pair for word in side)
    special = ["<unk>", "</s>", "<pad>"]
    tokens = special + [word for word, _ in counts.most_common(VOCABULARY - len(special))]
    vocab = {token: number for number, token in enumerate(tokens)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(special)
    return tokenizer


def write_inputs() -> None:
    pairs = short_pairs()
    for name, part in {"valid": pairs[:VALIDATION], "train": pairs[VALIDATION:]}.items():
        for side, language in enumerate(("en", "es")):
            text = "".join(" ".join(pair[side]) + "\n" for pair in part)
            Path(f"{name}.{language}").write_text(text, encoding="utf-8")
    Path("tokenizer.json").write_text(word_tokenizer(pairs[VALIDATION:]).to_str(), encoding="utf-8")
    Path("config.yaml").write_text(yaml.safe_dump(CONFIG))


def next_in(order: Tensor) -> Tensor:
    """For each verse, the one that follows it in `order`, so never itself."""
    return order.roll(-1)[order.argsort()]


@torch.no_grad()
def gap_is_clear() -> bool:
    config = load_config("run/config.yaml")
    data = open_data(config.data, config.run.seed, config.model.vocab_size, config.model.arch)
    inputs, targets, sources = map(torch.from_numpy, data.valid.batch(range(len(data.valid))))
    model, tokens = megadeep.load("run"), int((targets >= 0).sum())

    def verse_losses(given: Tensor) -> Tensor:
        logits = model(given, inputs).transpose(1, 2)
        return torch.nn.functional.cross_entropy(logits, targets, reduction="none").sum(dim=1)

    right = verse_losses(sources)
    logged = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1])["valid_loss"]
    print(f"validation loss in nats a token, on {len(sources):,} verses and {tokens:,} tokens")
    print(f"  right sources: {right.sum() / tokens:.4f} (the training run logged {logged:.4f})")
    lengths = sources.ne(data.vocabulary.pad_id).sum(dim=1)
    # The verses are in random order already.
    orders = {"shuffled": torch.arange(len(sources)), "shuffled by length": lengths.argsort(stable=True)}
    clear = True
    for name, order in orders.items():
        wrong = verse_losses(sources[next_in(order)])
        gap, error = (wrong - right).sum() / tokens, (wrong - right).std() * len(sources) ** 0.5 / tokens
        print(f"  {name}: {wrong.sum() / tokens:.4f}, a gap of {gap:.3f} ± {error:.3f}")
        clear &= bool(gap >= max(CLEAR_GAP_NATS, CLEAR_GAP_STANDARD_ERRORS * error))
    return clear


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="passed to `megadeep train`")
    overrides = parser.parse_args().overrides
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        write_inputs()
        started = time.perf_counter()
        if status := subprocess.call([sys.executable, "-m", "megadeep", "train", "config.yaml", *overrides]):
            sys.exit(status)
        print(f"trained in {time.perf_counter() - started:.0f} s")
        if not gap_is_clear():
            sys.exit("FAILED: the right sources are not clearly better than shuffled ones")


if __name__ == "__main__":
    main()
