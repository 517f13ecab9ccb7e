"""`megadeep generate`."""

import argparse
import time
from collections.abc import Iterator

from megadeep.cli import arguments
from megadeep.cli.output import print_json, warn
from megadeep.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_checkpoint(parser)
    add, whole, number = parser.add_argument, arguments.whole_number, arguments.number
    add("--prompt", metavar="TEXT", default="", help="to continue, or for an encoder-decoder to translate")
    add(
        "--max-new-tokens",
        metavar="N",
        type=whole(0),
        default=200,
        help="the most tokens to write; default: %(default)s",
    )
    add(
        "--temperature",
        metavar="T",
        type=number(lambda value: value >= 0, "of 0 or more"),
        help="0 is greedy; default: 1, or 0 for a translation",
    )
    add("--top-k", metavar="K", type=whole(0), help="draw from the K likeliest tokens; 0: all")
    share = number(lambda value: 0 < value <= 1, "above 0 and at most 1")
    add("--top-p", metavar="P", type=share, default=1.0, help="draw from the likeliest that add up to P")
    add("--seed", type=whole(0), default=0, help="fixes the draws; default: %(default)s")
    add("--device", choices=["auto", "cpu", "cuda"], default="auto", help="auto: CUDA where torch finds it")
    add("--no-cache", action="store_true", help="compute every position again for each token")
    arguments.add_trust_code(parser)
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> None:
    from megadeep.checkpoint.store import candidates, use_newest_whole
    from megadeep.inference.generation import TextGenerator, pieces_of_text
    from megadeep.inference.sampling import Sampling
    from megadeep.world import World

    writer = use_newest_whole(
        candidates(args.checkpoint),
        lambda found: TextGenerator(found, args.prompt, args.device, warn, args.trust_code),
        warn,
        World(),
    )
    temperature = float(not writer.translates) if args.temperature is None else args.temperature
    sampling, end, ids = Sampling(temperature, args.top_k, args.top_p), writer.spec.vocabulary.end_id, []

    def text_tokens() -> Iterator[int]:
        with writer.compute.applied():
            for token in writer.tokens(sampling, args.seed, args.max_new_tokens, cached=not args.no_cache):
                ids.append(token)
                if token != end:
                    yield token

    before = [] if writer.start == [end] else writer.start
    pieces, began = pieces_of_text(writer.tokenizer, before, text_tokens()), time.perf_counter()
    if args.json:
        result = {"prompt": args.prompt, "text": "".join(pieces), "ids": ids}
        print_json(result | {"ended": ids[-1:] == [end], "seconds": time.perf_counter() - began})
        return
    print("" if writer.translates else printable(args.prompt), end="", flush=True)
    for piece in pieces:
        print(printable(piece), end="", flush=True)
    print()
