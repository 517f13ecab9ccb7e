"""`megadeep probe`."""

import argparse
import os
from typing import Any

from megadeep.cli import arguments
from megadeep.cli.output import print_json, warn
from megadeep.errors import UserError
from megadeep.rules import RULES
from megadeep.runtime.launch import launch_from

_LEGEND = """
loss: on a fixed batch, before and after.
change: how far one update moves the model's output, relative to its size; the first, and the largest.
spread: the share of the output that differs between tokens, after one update. At 0, the input is ignored.
gradient: a layer's mean gradient norm in each fifth of a stack, from input to output, at the last step.
A few steps show only early instability, which a warm-up can tame. --steps 200 shows if a model learns."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_config(parser)
    positive = arguments.number(lambda value: value > 0, "above 0")
    parser.add_argument(
        "--lr",
        type=arguments.listed(positive),
        help="learning rates to try, such as 1e-3,3e-3; default: optimizer.lr",
    )
    parser.add_argument("--rules", type=arguments.listed(_rule), help="such as deepnorm,pre-ln; default: all")
    parser.add_argument(
        "--steps",
        type=arguments.whole_number(2),
        default=12,
        help="steps of each trial; default: %(default)s",
    )
    arguments.add_json(parser)


def _rule(name: str) -> str:
    if name not in RULES:
        raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(RULES)}")
    return name


def run(args: argparse.Namespace) -> None:
    from megadeep.config.loading import load_config

    if (launch := launch_from(os.environ)) and launch.size > 1:
        raise UserError("probe runs in one process; start it without a launcher")
    config = load_config(args.config, args.overrides)
    from megadeep.probe.survey import Survey

    survey, model = Survey(config), config.model
    rules = list(dict.fromkeys(args.rules or [model.residual, *RULES]))
    trials = survey.trials(rules, args.lr or [config.optimizer.lr], args.steps, warn)
    layers = {depth.stack: depth.layers for depth in model.stacks}
    if args.json:
        measured = {
            "rule": model.residual,
            "layers": layers,
            "steps": args.steps,
            "device": survey.device.type,
        }
        print_json(measured | {"narrowed": survey.narrowed, "trials": list(trials)})
        return
    depth = "+".join(map(str, layers.values()))
    print(f"{args.steps} steps of a {depth}-layer {model.arch} on {survey.device.type}, with no warm-up")
    changes = [f"{key} {change['from']} -> {change['to']}" for key, change in survey.narrowed.items()]
    print(f"narrowed: {', '.join(changes) or 'nothing'}")
    if "model.hidden" in survey.narrowed:
        print("A wider model is usually less tolerant of a high learning rate than this one.")
    print(f"\n{'rule':<15}{'lr':<8}{'loss':<15}{'change':<16}{'spread':<8}trouble", flush=True)
    for trial in trials:
        print(_lines(trial), flush=True)
    print(_LEGEND)


def _lines(trial: dict[str, Any]) -> str:
    loss = f"{trial['loss'][0]:.2f} -> {trial['loss'][-1]:.2f}"
    change = f"{trial['output_change'][0]:.3f}, {max(trial['output_change']):.3f}"
    figures = f"{trial['lr']:<7g} {loss:<14} {change:<15} {trial['token_spread'][0]:<8.3f}"
    lines = [f"{trial['rule']:<15}{figures}{trial['trouble'] or 'none seen'}"]
    for stack, parts in trial["gradient_by_depth"].items():
        lines.append(f"  {stack} gradient  " + "  ".join(f"{part:.1e}" for part in parts))
    return "\n".join(lines)
