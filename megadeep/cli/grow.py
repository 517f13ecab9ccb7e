"""`megadeep grow`."""

import argparse
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from megadeep.cli import arguments
from megadeep.cli.output import print_rows, warn
from megadeep.cli.signals import unwinding_on_sigterm

if TYPE_CHECKING:
    from megadeep.convert.grow import Grown

_TOLERANCE = 1e-4  # of the largest logit, or of 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_checkpoint(parser)
    parser.add_argument("out", metavar="OUT", help="a new or empty folder, which becomes the run folder")
    depth = arguments.whole_number(1)
    parser.add_argument("--layers", metavar="N", type=depth, help="the new model.layers; default: as before")
    parser.add_argument(
        "--encoder-layers", metavar="N", type=depth, help="the new model.encoder_layers; default: as before"
    )
    parser.add_argument(
        "--streams",
        metavar="N",
        type=depth,
        help="the new model.streams, a multiple of the old; default: as before",
    )
    parser.add_argument(
        "--experts",
        metavar="N",
        type=arguments.whole_number(2),
        help="turn each feed-forward into a mixture of N copies",
    )
    parser.add_argument(
        "--active", metavar="K", type=depth, help="with --experts: how many each token goes to; default: 2"
    )
    parser.add_argument(
        "--method",
        choices=["insert", "stack"],
        default="insert",
        help="insert layers that leave the function as it is (default), or stack copies of the model",
    )
    arguments.add_trust_code(parser)


def run(args: argparse.Namespace) -> None:
    from megadeep.checkpoint.store import candidates, use_newest_whole
    from megadeep.convert.grow import Growth, grow
    from megadeep.world import World

    out = Path(args.out).expanduser().resolve()
    growth = Growth(args.layers, args.encoder_layers, args.method, args.streams, args.experts, args.active)
    with unwinding_on_sigterm():
        grown = use_newest_whole(
            candidates(args.checkpoint),
            lambda found: grow(found, out, growth, args.trust_code),
            warn,
            World(),
        )
    print_rows(_rows(grown, out, args.method))
    if (change := grown.change) and not change.largest_change <= _TOLERANCE * max(1, change.largest_logit):
        warn(
            "the grown model does not compute quite the same function: its norms notice "
            f"model.norm_eps={grown.manifest.spec.config.eps:g}"
        )


def _rows(grown: "Grown", out: Path, method: str) -> dict[str, str]:
    from megadeep.checkpoint.run_config import load_config
    from megadeep.config.programme import programme

    old, new = grown.source.manifest, grown.manifest
    stacks = old.spec.config.stacks, new.spec.config.stacks
    is_deeper = stacks[0] != stacks[1]
    rows = {"grew": f"{grown.source.folder} to {out}" + f", by {method}" * is_deeper}
    if old.spec.config.streams != new.spec.config.streams:
        rows["streams"] = f"{old.spec.config.streams} -> {new.spec.config.streams}"
    if (experts := new.spec.config.experts) and not old.spec.config.experts:
        rows["experts"] = (
            f"{experts.count} copies of each feed-forward, of which a token goes to {experts.active}"
        )
    for was, now in zip(*stacks, strict=True) if is_deeper else ():
        before, after = old.spec.constants_of(was), new.spec.constants_of(now)
        rows[now.stack] = (
            f"{was.layers:,} -> {now.layers:,} layers, alpha {before.alpha:.4g} -> {after.alpha:.4g}, "
            f"beta {before.beta:.4g} -> {after.beta:.4g}"
        )
    rows["parameters"] = f"{old.parameters:,} -> {new.parameters:,}"
    if grown.change:
        rows["logits"] = f"changed by at most {grown.change.largest_change:.1e}, on random tokens"
    command = f"megadeep train {shlex.quote(str(out / 'config.yaml'))}"
    config = load_config(out / "config.yaml")
    if new.step < (steps := programme(config, new.step, new.progress.tokens_read)[-1].stop):
        return rows | {"go on": f"from step {new.step:,} of {steps:,}: {command}"}
    key = config.train.length_key
    return rows | {"go on": f"all {steps:,} steps are trained, so give a higher N: {command} {key}=N"}
