"""Whether depth pays: byte decoders of hidden 32, after 1,000 steps of 8 × 64 tokens.

    python -m benchmarks.depth tinyshakespeare.txt runs/depth [STUDY ...] [--manual]

The text is Andrej Karpathy's tinyshakespeare. The gcide study reads Debian's dict-gcide through the
5,000-entry BPE in tests/data/gpt2 of bigscience-workshop/Megatron-DeepSpeed.

It trains only the runs that its results file lacks, the shallow ones first, and a long run saves checkpoints
in the folder. A run takes about 2.3 s a layer on one core.
"""

import argparse
import io
import re
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

from benchmarks.depth.lab import Lab
from benchmarks.depth.studies import DEPTHS, SEEDS, STUDIES

_PAGE = Path(__file__).parents[2] / "docs/scaling.md"


def table_of(study: str, lab: Lab) -> str:
    with redirect_stdout(io.StringIO()) as printed:
        STUDIES[study](lab)
    return printed.getvalue()


def update_manual(lab: Lab) -> None:
    """Redraws the picture, and replaces the table after each `<!-- study -->` of the page."""
    from benchmarks.depth.picture import draw

    draw(lab, _PAGE.with_name("depth.svg"))
    marked = re.compile(r"^(<!-- (\w+) -->\n)\n(?:\|.*\n)+", re.MULTILINE)
    _PAGE.write_text(marked.sub(lambda found: found[1] + table_of(found[2], lab), _PAGE.read_text()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("studies", nargs="*", metavar="STUDY", help=", ".join(STUDIES))
    parser.add_argument("--dictionary", type=Path, default=Path("/usr/share/dictd/gcide.dict.dz"))
    parser.add_argument("--tokenizer", type=Path, default=Path("gpt2-tiny-vocab.json"))
    parser.add_argument(
        "--anew", action="store_true", help="keep results in the folder, not beside this file"
    )
    parser.add_argument("--layers", type=int, default=DEPTHS[-1], help="start no deeper run; 0: only print")
    parser.add_argument("--seeds", type=int, default=SEEDS, help="start no run with a further seed")
    parser.add_argument("--manual", action="store_true", help="then update the manual's tables and picture")
    args = parser.parse_args()
    if unknown := set(args.studies) - STUDIES.keys():
        parser.error(f"{', '.join(unknown)} is not one of {', '.join(STUDIES)}")
    folder, studies = args.folder.resolve(), args.studies or list(STUDIES)
    results = (folder if args.anew else Path(__file__).parent) / "results.jsonl"
    lab = Lab(args.text.resolve(), args.dictionary, args.tokenizer, folder, results, 0, args.seeds)
    for most in DEPTHS:
        for study in studies:
            table_of(study, replace(lab, most_layers=min(most, args.layers)))
    for study in studies:
        print(table_of(study, lab), end="")
    if args.manual:
        update_manual(lab)


if __name__ == "__main__":
    main()
