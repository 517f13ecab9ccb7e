"""Whether depth pays: byte decoders of hidden 32, after 1,000 steps of 8 × 64 tokens.

    python -m benchmarks.depth tinyshakespeare.txt runs/depth [STUDY ...] [--picture docs/depth.svg]

The text is Andrej Karpathy's tinyshakespeare. The gcide study reads Debian's dict-gcide through the
5,000-entry BPE in tests/data/gpt2 of bigscience-workshop/Megatron-DeepSpeed.

FOLDER/results.jsonl keeps each result, and long runs save checkpoints, so the same command goes on. A copy of
benchmarks/depth/results.jsonl there has the manual's results. A run takes about 2.3 s a layer on one core.
"""

import argparse
from pathlib import Path

from benchmarks.depth.lab import Lab
from benchmarks.depth.studies import DEPTHS, SEEDS, STUDIES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("studies", nargs="*", metavar="STUDY", help=", ".join(STUDIES))
    parser.add_argument("--dictionary", type=Path, default=Path("/usr/share/dictd/gcide.dict.dz"))
    parser.add_argument("--tokenizer", type=Path, default=Path("gpt2-tiny-vocab.json"))
    parser.add_argument("--picture", type=Path, help="of the depths study")
    parser.add_argument("--layers", type=int, default=DEPTHS[-1], help="start no deeper run; 0: only print")
    parser.add_argument("--seeds", type=int, default=SEEDS, help="start no run with a further seed")
    args = parser.parse_args()
    if unknown := set(args.studies) - STUDIES.keys():
        parser.error(f"{', '.join(unknown)} is not one of {', '.join(STUDIES)}")
    lab = Lab(
        args.text.resolve(), args.dictionary, args.tokenizer, args.folder.resolve(), args.layers, args.seeds
    )
    for name in args.studies or STUDIES:
        STUDIES[name](lab)
    if args.picture:
        from benchmarks.depth.picture import draw

        draw(lab, args.picture)


if __name__ == "__main__":
    main()
