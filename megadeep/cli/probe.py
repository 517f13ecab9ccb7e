"""`megadeep probe`."""

import argparse
import os
from typing import TYPE_CHECKING, Any

from megadeep.cli import arguments
from megadeep.cli.output import print_json, warn
from megadeep.errors import UserError
from megadeep.rules import RULES
from megadeep.runtime.launch import launch_from

if TYPE_CHECKING:
    from megadeep.probe.survey import Survey

_LEGEND = """
size: layers × hidden.
loss: on a fixed batch, before and after.
change: how far one update moves the model's output, relative to its size; the first, and the largest.
spread: the share of the output that differs between tokens, after one update. At 0, the input is ignored.
gradient: a layer's mean gradient norm in each fifth of a stack, from input to output, at the last step."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_config(parser)
    positive = arguments.number(lambda value: value > 0, "above 0")
    parser.add_argument(
        "--lr",
        type=arguments.listed(positive),
        help="learning rates to try, such as 1e-3,3e-3; default: optimizer.lr",
    )
    parser.add_argument(
        "--rules",
        type=arguments.listed(_rule),
        help="such as deepnorm,pre-ln; default: the config's",
    )
    sizes = arguments.listed(arguments.whole_number(1))
    parser.add_argument("--layers", type=sizes, default=[], help="depths to try, such as 4,16,64")
    parser.add_argument("--hidden", type=sizes, default=[], help="widths to try, such as 64,256")
    parser.add_argument(
        "--steps",
        type=arguments.whole_number(2),
        help="steps of each trial; default: 200, which a collapse can take to show",
    )
    parser.add_argument(
        "--warmup", type=arguments.whole_number(0), help="steps of warm-up; default: the config's"
    )
    arguments.add_json(parser)


def _rule(name: str) -> str:
    if name not in RULES:
        raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(RULES)}")
    return name


def run(args: argparse.Namespace) -> None:
    from megadeep.checkpoint.run_config import load_config

    if (launch := launch_from(os.environ)) and launch.size > 1:
        raise UserError("probe runs in one process; start it without a launcher")
    config = load_config(args.config, args.overrides)
    from megadeep.probe.survey import Survey
    from megadeep.probe.transfer import transfer

    survey = Survey(config, args.layers, args.hidden)
    args.steps = args.steps or survey.steps_to_see()
    if (args.warmup or 0) >= args.steps:
        raise UserError(f"--warmup {args.warmup} must be below --steps {args.steps}")
    model = survey.config.model
    rules = list(dict.fromkeys(args.rules or [model.residual]))
    if not args.json:
        _print_heading(survey, args)
    trials = []
    for trial in survey.trials(rules, args.lr or [config.optimizer.lr], args.steps, warn, args.warmup):
        trials.append(trial)
        if not args.json:
            print(_lines(trial), flush=True)
    verdicts = transfer(trials)
    if args.json:
        layers = {depth.stack: depth.layers for depth in model.stacks}
        measured = {
            "rule": model.residual,
            "layers": layers,
            "steps": args.steps,
            "device": survey.device.type,
        }
        print_json(measured | {"narrowed": survey.narrowed, "trials": trials, "transfer": verdicts})
        return
    for verdict in verdicts:
        print(_transfer_lines(verdict))
    if any(verdict["trouble"] for verdict in verdicts) and args.hidden and not config.optimizer.base_hidden:
        print(f"optimizer.base_hidden={min(args.hidden)} carries that width's learning rate to the others.")
    print(_LEGEND)


def _print_heading(survey: "Survey", args: argparse.Namespace) -> None:
    model, optimizer = survey.config.model, survey.config.optimizer
    depth = "" if args.layers else "+".join(str(depth.layers) for depth in model.stacks) + "-layer "
    steps = survey.warmup_of(args.steps) if args.warmup is None else args.warmup
    warmup = f"{steps} steps of" if steps else "no"
    print(f"{args.steps} steps of a {depth}{model.arch} on {survey.device.type}, with {warmup} warm-up")
    changes = [f"{key} {change['from']} -> {change['to']}" for key, change in survey.narrowed.items()]
    print(f"narrowed: {', '.join(changes) or 'nothing'}")
    if "model.hidden" in survey.narrowed and not optimizer.base_hidden:
        print("Without optimizer.base_hidden, a wider model is less tolerant of a high learning rate.")
    print(f"\n{'rule':<15}{'size':<12}{'lr':<8}{'loss':<15}{'change':<16}{'spread':<8}trouble", flush=True)


def _size(trial: dict[str, Any]) -> str:
    return f"{trial['layers']}×{trial['hidden']}"


def _transfer_lines(verdict: dict[str, Any]) -> str:
    lines = [f"\ntransfer under {verdict['rule']}: {verdict['trouble'] or 'no trouble seen'}"]
    lines.append(f"  the first change, largest over the smallest model's: {verdict['change_growth']:.1f}×")
    if best := ", ".join(f"{_size(each)} {each['lr']:g}" for each in verdict["best_lr"]):
        lines.append(f"  the best learning rate: {best}")
    return "\n".join(lines)


def _lines(trial: dict[str, Any]) -> str:
    loss = f"{trial['loss'][0]:.2f} -> {trial['loss'][-1]:.2f}"
    change = f"{trial['output_change'][0]:.3f}, {max(trial['output_change']):.3f}"
    figures = f"{trial['lr']:<7g} {loss:<14} {change:<15} {trial['token_spread'][0]:<8.3f}"
    calm = f"unknown; not tried: {'; '.join(trial['unseen'])}" if trial["unseen"] else "none seen"
    lines = [f"{trial['rule']:<15}{_size(trial):<11} {figures}{trial['trouble'] or calm}"]
    for stack, parts in trial["gradient_by_depth"].items():
        lines.append(f"  {stack} gradient  " + "  ".join(f"{part:.1e}" for part in parts))
    return "\n".join(lines)
