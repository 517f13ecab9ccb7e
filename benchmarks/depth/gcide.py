"""Writes the text of Debian's dict-gcide as UTF-8, without its indentation.

python benchmarks/depth/gcide.py gcide.txt
"""

import argparse
import gzip
from pathlib import Path

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--megabytes", type=int, default=0, help="read only so much of it; default: all")
    parser.add_argument("--dictionary", default="/usr/share/dictd/gcide.dict.dz")
    args = parser.parse_args()
    with gzip.open(args.dictionary, "rt", encoding="latin-1") as file:
        text = "".join(line.lstrip(" ") for line in file.readlines(args.megabytes * 10**6))
    args.out.parent.mkdir(parents=True, exist_ok=True)
    scratch = args.out.with_name(f".{args.out.name}.incomplete")
    scratch.write_text(text, encoding="utf-8")
    scratch.replace(args.out)
