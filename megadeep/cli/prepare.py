"""`megadeep prepare`: documents, sentence pairs or fine-tuning examples to Megatron's .bin and .idx."""

import argparse
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from megadeep.cli.signals import unwinding_on_sigterm
from megadeep.errors import UserError
from megadeep.runtime.launch import usable_cores
from megadeep.text import printable

if TYPE_CHECKING:
    from megadeep.data.indexed.files import DatasetFiles
    from megadeep.data.prepare import Prepared
    from megadeep.data.text.files import InputFiles
    from megadeep.data.text.reading import ReadOptions
    from megadeep.data.tokenizer.core import TokenizerRecord

_MOST_WORKERS = 256
# One thread reads and parses for all workers, so beyond this more seldom help.
_MOST_DEFAULT_WORKERS = 16
_SECONDS_BETWEEN_PLAIN_LINES = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs", nargs="*", metavar="INPUT", help="text, JSONL or Parquet files, folders or globs"
    )
    parser.add_argument("--out", required=True, metavar="PREFIX", help="write PREFIX.bin and PREFIX.idx")
    parser.add_argument(
        "--tokenizer",
        default="bytes",
        metavar="T",
        help="bytes (default), a tokenizer.json, a vocab.json beside its merges, "
        "or a Hugging Face name or folder",
    )
    keys = parser.add_mutually_exclusive_group()
    keys.add_argument(
        "--key", help="the JSON key or Parquet column; dots reach nested fields (default: text)"
    )
    keys.add_argument(
        "--pair-keys",
        nargs=2,
        metavar=("SOURCE", "TARGET"),
        help="the keys or columns of sentence pairs (default: source and target, where there is no text)",
    )
    parser.add_argument("--source", metavar="FILE", help="in place of INPUT: one sentence on each line")
    parser.add_argument("--target", metavar="FILE", help="the translations of --source, line for line")
    parser.add_argument(
        "--workers",
        type=_worker_count,
        metavar="N",
        help=f"threads that tokenise (default: one a core, up to {_MOST_DEFAULT_WORKERS})",
    )
    parser.add_argument("--end-token", metavar="TOKEN", help="ends each document (default: the tokenizer's)")
    parser.add_argument(
        "--chat-template", metavar="FILE", help="a Jinja file that renders chats (default: the tokenizer's)"
    )
    parser.add_argument(
        "--format", choices=["text", "jsonl", "parquet"], help="of every input (default: from its name)"
    )
    parser.add_argument("--encoding", help="of files with no byte-order mark (default: UTF-8)")
    parser.add_argument(
        "--special-tokens",
        choices=["ids", "text"],
        default="ids",
        help="what a special token spelt out in the text, such as </s>, becomes (default: its id)",
    )
    parser.add_argument("--skip-bad", action="store_true", help="skip and count bad records")
    parser.add_argument("--overwrite", action="store_true", help="replace the dataset at PREFIX")


def run(args: argparse.Namespace) -> None:
    from megadeep.config.data import resolve_tokenizer
    from megadeep.data.indexed.files import DatasetFiles
    from megadeep.data.prepare import prepare
    from megadeep.data.text.reading import TEXT_KEYS, ReadOptions, holds_examples
    from megadeep.data.tokenizer.loading import load_tokenizer, use_chat_template

    try:
        tokenizer_name = resolve_tokenizer(args.tokenizer)
    except ValueError as error:
        raise UserError(f"--tokenizer {error}") from None
    inputs = _inputs(args)
    has_keys = args.key is not None or args.pair_keys
    examples = not has_keys and holds_examples(inputs, args.encoding, rather=bool(args.chat_template))
    options = ReadOptions(
        TEXT_KEYS if examples else _keys(args, inputs),
        args.encoding,
        args.skip_bad,
        args.format,
        args.special_tokens,
        examples,
    )
    out = DatasetFiles.named_by(os.path.expanduser(args.out))
    tokenizer = load_tokenizer(tokenizer_name, args.end_token)
    if args.chat_template:
        use_chat_template(tokenizer, os.path.expanduser(args.chat_template))

    started = time.perf_counter()
    with unwinding_on_sigterm(), _progress(inputs.size) as on_position:
        prepared = prepare(
            inputs,
            out,
            tokenizer,
            options,
            workers=args.workers or min(usable_cores(), _MOST_DEFAULT_WORKERS),
            overwrite=args.overwrite,
            on_position=on_position,
        )
    for line in _summary(inputs, options, out, tokenizer.record, prepared, time.perf_counter() - started):
        print(printable(line))


def _inputs(args: argparse.Namespace) -> "InputFiles":
    from megadeep.data.text.files import aligned_inputs, find_inputs

    if args.inputs and args.source is None and args.target is None:
        return find_inputs([os.path.expanduser(name) for name in args.inputs], args.format, args.encoding)
    if args.inputs or args.source is None or args.target is None:
        raise UserError("give either INPUT files, or both --source and --target")
    if args.key is not None or args.pair_keys or args.format:
        raise UserError("--source and --target are plain text; --key, --pair-keys and --format do not apply")
    return aligned_inputs(os.path.expanduser(args.source), os.path.expanduser(args.target))


def _keys(args: argparse.Namespace, inputs: "InputFiles") -> tuple[str, ...]:
    from megadeep.data.text.reading import TEXT_KEYS, evident_keys

    if args.key is not None:
        if all(file.format == "text" for file in inputs.files):
            raise UserError(
                f"--key needs JSONL or Parquet, but {inputs.files[0].path} is named like text; give --format"
            )
        return (args.key,)
    return tuple(args.pair_keys or evident_keys(inputs, args.encoding) or TEXT_KEYS)


def _worker_count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= _MOST_WORKERS:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 to {_MOST_WORKERS}")
    return int(text)


@contextmanager
def _progress(total_bytes: int) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal; otherwise a plain line now and then."""
    if not sys.stderr.isatty():
        yield _plain_progress(total_bytes)
        return
    from rich import console, progress

    columns = (
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=total_bytes)
        yield lambda position: bar.update(task, completed=position)


def _plain_progress(total_bytes: int) -> Callable[[int], None]:
    last_line = time.monotonic()

    def report(position: int) -> None:
        nonlocal last_line
        if time.monotonic() - last_line >= _SECONDS_BETWEEN_PLAIN_LINES:
            last_line = time.monotonic()
            print(f"read {position / 1e6:,.0f} of {total_bytes / 1e6:,.0f} MB", file=sys.stderr, flush=True)

    return report


def _summary(
    inputs: "InputFiles",
    options: "ReadOptions",
    out: "DatasetFiles",
    tokenizer: "TokenizerRecord",
    prepared: "Prepared",
    seconds: float,
) -> Iterator[str]:
    from megadeep.data.text.reading import special_tokens_note

    formats = Counter(file.format for file in inputs.files)
    yield f"wrote {out.bin} and {out.idx} in {seconds:.1f} s"
    yield f"  input files  {', '.join(f'{count:,} {name}' for name, count in formats.items())}"
    kind = "pairs" if options.pairs else "examples" if options.examples else "documents"
    yield f"  {kind:13}{prepared.documents:,}"
    yield f"  tokens       {prepared.tokens:,} ({prepared.dtype.name})"
    start = "" if tokenizer.start_id is None or options.pairs else f"start token {tokenizer.start_id}, "
    ids = f"{tokenizer.vocab_size:,} ids, {start}end token {tokenizer.end_id}"
    yield f"  tokenizer    {tokenizer.name} ({ids})"
    if prepared.empty_documents:
        yield f"  {options.dropped}: {prepared.empty_documents:,}"
    yield from (f"  {remark}" for remark in prepared.remarks)
    if prepared.special_tokens:
        yield f"  {special_tokens_note(prepared.special_tokens)}"
    if inputs.left_out:
        yield f"  files left out as not text: {len(inputs.left_out):,}, such as {inputs.left_out[0]}"
    if prepared.bad_records:
        yield f"  bad records skipped: {prepared.bad_records:,}, such as"
        yield from (f"    {record}" for record in prepared.first_bad_records)
