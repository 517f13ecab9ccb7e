"""Writes the text of Debian's dict-gcide as UTF-8, without its indentation, and a tokenizer for it.

python benchmarks/depth/gcide.py gcide.txt --characters characters.json
"""

import argparse
import gzip
from pathlib import Path

from tokenizers import Tokenizer, models

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--characters", type=Path, help="a tokenizer with one id for each of its characters")
    parser.add_argument("--megabytes", type=int, default=0, help="read only so much of it; default: all")
    parser.add_argument("--dictionary", default="/usr/share/dictd/gcide.dict.dz")
    args = parser.parse_args()
    with gzip.open(args.dictionary, "rt", encoding="latin-1") as file:
        text = "".join(line.lstrip(" ") for line in file.readlines(args.megabytes * 10**6))
    args.out.parent.mkdir(parents=True, exist_ok=True)
    if args.characters:  # The text uses few of the 256 bytes, and the others' rows would count as parameters.
        ids = {token: number for number, token in enumerate(["<eos>", *sorted(set(text))])}
        Tokenizer(models.BPE(ids, [])).save(str(args.characters))
    scratch = args.out.with_name(f".{args.out.name}.incomplete")
    scratch.write_text(text, encoding="utf-8")
    scratch.replace(args.out)
