"""`megadeep eval`."""

import argparse
import os
from typing import Any

from megadeep.cli import arguments
from megadeep.cli.output import print_json, print_rows, print_table, warn
from megadeep.runtime.launch import Launch, launch_from


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_checkpoint(parser)
    arguments.add_overrides(parser, "parallel.pipeline=2")
    parser.add_argument(
        "--data", metavar="PATH", help="anything that data.train takes; default: the validation data"
    )
    parser.add_argument(
        "--layers",
        action="store_true",
        help="for each layer: the loss without its branches, and the angle by which they turn the stream",
    )
    arguments.add_trust_code(parser)
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> int:
    from megadeep.inference.evaluation import evaluate, first_config
    from megadeep.inference.request import Request
    from megadeep.runtime.stopping import StopRequest
    from megadeep.runtime.supervisor import supervise
    from megadeep.runtime.watchdog import end_with_the_job

    request = Request(args.checkpoint, args.data, args.overrides, args.trust_code, args.layers)
    if (launch := launch_from(os.environ)) is not None:
        end_with_the_job()
    elif (ranks := request.layout(config := first_config(request), None).ranks) > 1:
        return supervise(args.words, ranks, config.run.device, StopRequest())
    if (result := evaluate(request, launch or Launch())) is None:
        return 0
    if args.layers:
        _keep_for_the_report(result)
    if args.json:
        print_json(result)
    else:
        print_rows(_rows(result))
        if args.layers:
            _print_layers(result)
    return 0


def _keep_for_the_report(result: dict[str, Any]) -> None:
    from megadeep.report.layer_use import write_layer_use

    try:
        write_layer_use(result)
    except OSError as error:
        warn(f"the report will not show this: cannot write {error.filename}: {error.strerror}")


def _print_layers(result: dict[str, Any]) -> None:
    rows = [
        [
            f"{each['stack']} {each['layer']}",
            f"{each['loss_skipped']:.6f}",
            f"{each['loss_skipped'] - result['loss']:+.6f}",
            f"{each['angle_degrees']:7.3f}",
        ]
        for each in result["layers"]
    ]
    print()
    print_table(["layer", "loss if skipped", "change", "angle, degrees"], rows)


def _rows(result: dict[str, Any]) -> dict[str, str]:
    from megadeep.engine.hop_errors import describe_errors
    from megadeep.runtime.device import GpuMemory

    on_gpu = {}
    if memory := result["gpu_memory"]:
        on_gpu = {"attention": result["attention"], "memory": f"at the start, {GpuMemory(**memory)}"}
    bits, read, available = result["bits_per_byte"], result["sequences"], result["sequences_available"]
    capped = f" of {available:,}; data.valid_samples=null reads all" if read < available else ""
    return {
        "checkpoint": result["checkpoint"],
        "data": "; ".join([", ".join(result["data"]), *result["notes"]]),
        "ran": f"on {result['device']} in {result['precision']}, with {result['kernels']} kernels",
        **on_gpu,
        "tokens": f"{result['tokens']:,}, in {read:,} sequences{capped}",
        "loss": f"{result['loss']:.6f}",
        **{
            f"loss/{name}": f"{each['loss']:.6f}, on {each['tokens']:,} tokens"
            for name, each in result["sets"].items()
        },
        **({"share wrong": errors} if (errors := describe_errors(result)) else {}),
        "perplexity": f"{result['perplexity']:.4f}",
        "bits per byte": "unknown: no tokenizer, or no text" if bits is None else f"{bits:.4f}",
    }
