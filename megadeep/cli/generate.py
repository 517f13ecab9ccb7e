"""`megadeep generate`."""

import argparse
import os
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from megadeep.cli import arguments
from megadeep.cli.output import print_json, warn
from megadeep.errors import UserError
from megadeep.text import printable

if TYPE_CHECKING:
    from megadeep.inference.generation import TextGenerator
    from megadeep.inference.prompts import Prompt


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_checkpoint(parser)
    add, whole, number = parser.add_argument, arguments.whole_number, arguments.number
    what = "to continue, or for an encoder-decoder to translate; give it again for a batch"
    add("--prompt", metavar="TEXT", action="append", default=[], help=what)
    add(
        "--prompts",
        metavar="FILE",
        action="append",
        default=[],
        help="one on each line, or JSONL with prompt or messages",
    )
    add("--chat", action="store_true", help="each prompt is a user's turn, in the model's chat template")
    add("--system", metavar="TEXT", help="with --chat: a system message")
    add("--batch-size", metavar="N", type=whole(1), default=16, help="prompts at once; default: %(default)s")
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
    add(
        "--precision",
        choices=["auto", "fp32", "bf16", "fp8"],
        default="auto",
        help="auto: bf16 on a GPU that has it",
    )
    add("--no-cache", action="store_true", help="compute every position again for each token")
    arguments.add_trust_code(parser)
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> None:
    from megadeep.checkpoint.store import candidates, use_newest_whole
    from megadeep.inference.generation import TextGenerator
    from megadeep.runtime.compute import ComputeRequest
    from megadeep.world import World

    given, prompts = _prompts(args)
    request = ComputeRequest(args.device, args.precision, device_setting="--device")
    writer = use_newest_whole(
        candidates(args.checkpoint),
        lambda found: TextGenerator(found, prompts, request, warn, args.trust_code),
        warn,
        World(),
    )
    results, several = [], len(given) > 1 or bool(args.prompts)
    for number, (pieces, ids) in enumerate(_answers(writer, args)):
        if number % args.batch_size == 0:
            began = time.perf_counter()
        echoed = isinstance(prompts[number], str) and not writer.translates
        if args.json:
            result = {
                "prompt": each if isinstance(each := given[number], str) else each.messages,
                "text": "".join(pieces),
                "ids": ids,
                "precision": writer.compute.precision,
            }
            ended = bool(ids) and ids[-1] in writer.end_ids
            results.append(result | {"ended": ended, "seconds": time.perf_counter() - began})
            continue
        print(
            f"--- prompt {number + 1}\n" * several + printable(str(given[number])) * echoed,
            end="",
            flush=True,
        )
        for piece in pieces:
            print(printable(piece), end="", flush=True)
        print()
    if args.json:
        print_json(results if several else results[0])


def _prompts(args: argparse.Namespace) -> tuple[list["Prompt"], list["Prompt"]]:
    """Returns the prompts twice: as the user gave them, and as the model gets them."""
    from megadeep.data.examples.records import Chat
    from megadeep.inference.prompts import read_prompts

    if args.system is not None and not args.chat:
        raise UserError("--system needs --chat")
    if args.chat and not (args.prompt or args.prompts):
        raise UserError("--chat needs --prompt or --prompts")
    in_files = (prompt for path in args.prompts for prompt in read_prompts(os.path.expanduser(path)))
    given = [*args.prompt, *in_files] or [""]
    system = [] if args.system is None else [{"role": "system", "content": args.system}]
    if not args.chat:
        return given, given
    chats = (Chat([{"role": "user", "content": each}]) if isinstance(each, str) else each for each in given)
    return given, [chat._replace(messages=system + chat.messages) for chat in chats]


def _answers(writer: "TextGenerator", args: argparse.Namespace) -> Iterator[tuple[Iterator[str], list[int]]]:
    """Yields each prompt's answer as a stream of text, and a list of ids that fills as it is read."""
    from megadeep.inference.generation import pieces_of_text
    from megadeep.inference.sampling import Sampling

    temperature = float(not writer.translates) if args.temperature is None else args.temperature
    settings = (
        Sampling(temperature, args.top_k, args.top_p),
        args.seed,
        args.max_new_tokens,
        not args.no_cache,
    )

    def text_tokens(
        own: list[int], rows: list[list[int]], tokens: Iterator[tuple[int, int]]
    ) -> Iterator[int]:
        yield from (token for token in list(own) if token not in writer.end_ids)
        for number, token in tokens:  # The batch runs to its end while its first text is read.
            rows[number].append(token)
            if rows[number] is own and token not in writer.end_ids:
                yield token

    with writer.compute.applied():
        for first in range(0, len(writer.starts), args.batch_size):
            starts = writer.starts[first : first + args.batch_size]
            rows, tokens = [list[int]() for _ in starts], writer.tokens(starts, *settings)
            for start, own in zip(starts, rows, strict=True):
                markers = [writer.spec.vocabulary.end_id], [writer.tokenizer.record.start_id]
                before = [] if start.ids in markers else start.ids
                yield pieces_of_text(writer.tokenizer, before, text_tokens(own, rows, tokens)), own
