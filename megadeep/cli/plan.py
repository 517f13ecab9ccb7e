"""`megadeep plan`."""

import argparse
from datetime import timedelta
from itertools import groupby
from typing import Any

from megadeep.cli import arguments
from megadeep.cli.output import print_json, print_rows, print_table
from megadeep.errors import UserError
from megadeep.text import byte_size, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_config(parser)
    add, count = parser.add_argument, arguments.whole_number(1)
    add("--devices", metavar="N", type=count, help="rank the layouts that fit so many GPUs")
    add("--device-memory", metavar="SIZE", type=arguments.size, help="of each; default: 80GB")
    add(
        "--devices-per-node",
        metavar="N",
        type=count,
        default=8,
        help="GPUs joined by NVLink; default: %(default)s",
    )
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> None:
    from megadeep.checkpoint.run_config import load_config
    from megadeep.plan.search import Cluster
    from megadeep.plan.summary import plan_config
    from megadeep.runtime.launch import has_gpu_driver

    if args.device_memory and not args.devices:
        raise UserError("--device-memory needs --devices")
    config = load_config(args.config, args.overrides)
    cluster = args.devices and Cluster(args.devices, args.device_memory or 80 * 10**9, args.devices_per_node)
    on_gpu = config.run.device == "cuda" or (
        config.run.device == "auto" and bool(cluster or has_gpu_driver())
    )
    plan = plan_config(config, on_gpu, cluster)
    if args.json:
        print_json(plan)
        return
    print_rows(_facts(plan))
    if cluster:
        _print_ranking(plan)
    _print_stages(plan)
    if on_gpu:
        _print_speed(plan)
    if "phases" in plan:
        _print_phases(plan["phases"])


def _facts(plan: dict[str, Any]) -> dict[str, str]:
    export = plan["hf_export"]
    return {
        "parameters": f"{plan['parameters']:,}",
        "vocabulary": f"{plan['vocab_size']:,} ids, from {plan['vocab_size_from']}",
        **{stack: f"α {c['alpha']:.6f}, β {c['beta']:.6f}" for stack, c in plan["constants"].items()},
        "checkpoint": byte_size(plan["checkpoint_bytes"]),
        "Hugging Face": f"exports as {export['class']}"
        if export["class"]
        else f"exports with --custom-code, because of {' and '.join(export['obstacles'])}",
    }


def _print_ranking(plan: dict[str, Any]) -> None:
    cluster, layouts = plan["cluster"], plan["layouts"]
    devices = f"{cluster['devices']} × {byte_size(cluster['device_memory'])} with a tenth to spare"
    if not layouts:
        leanest = plan["leanest"]
        why = "no split of the heads, the layers and train.global_batch uses that many devices"
        if leanest:
            need = byte_size(leanest["estimated_peak_memory"])
            why = f"the leanest needs an estimated {need}: {' '.join(leanest['overrides'])}"
        print(f"\nNo layout fits {devices}; {why}")
        return
    print(f"\nLayouts that fit {devices}, by estimate, best first:")
    own = plan["own_layout"]
    too_large = ", which does not fit" * bool(
        own and own["estimated_peak_memory"] > 0.9 * cluster["device_memory"]
    )
    rows = [
        [
            *(override.partition("=")[2] for override in layout["overrides"]),
            byte_size(layout["estimated_peak_memory"]),
            f"{layout['estimated_bubble']:.0%}",
            f"{layout['estimated_mfu']:.1%}",
            f"{layout['estimated_relative_time']:.2f}" + f" (the config's own{too_large})" * (layout == own),
        ]
        for layout in layouts + [own] * (own is not None and own not in layouts)
    ]
    keys = [override.partition("=")[0].partition(".")[2] for override in layouts[0]["overrides"]]
    print_table([*keys, "memory", "bubble", "MFU", "time"], rows)
    if own is None:
        print("The config's own layout and batch do not divide among so many devices.")
    if layouts[0]["estimated_bubble"] > 0.25:
        print("So large a bubble means that train.global_batch is too small to keep these devices busy.")
    print(f"\nOverrides for the best:\n  {' '.join(layouts[0]['overrides'])}")


def _print_stages(plan: dict[str, Any]) -> None:
    layout, stages = plan["layout"], plan["stages"]
    degrees = " × ".join(f"{name} {layout[name]}" for name in ("tensor", "pipeline", "data"))
    print(
        f"\n{degrees} on {plan['device']} in {plan['precision']}: {plan['micro_batches']} micro-batch(es) "
        f"of {layout['micro_batch']} a step, and an estimated bubble of {plan['estimated_bubble']:.0%}"
    )
    print("\nEstimated memory of each rank:")
    rows = [[str(s["stage"]), _layers(s), *map(byte_size, s["estimated_memory"].values())] for s in stages]
    print_table(
        ["stage", "layers", *(name.replace("_", " ") for name in stages[0]["estimated_memory"])], rows
    )
    print(
        "The host copy, for a save in the background, is not part of the peak; without room, a save streams."
    )
    most = {
        link: max(s["estimated_traffic"][link] for s in stages) for link in stages[0]["estimated_traffic"]
    }
    print("\nEstimated traffic that a rank sends in a step, at most:")
    print("  " + ", ".join(f"{link} {byte_size(sent)}" for link, sent in most.items()))


def _print_speed(plan: dict[str, Any]) -> None:
    print("\nEstimated speed on H100s, from constants that no GPU has measured:")
    seconds, tokens, mfu, days, hours = (
        plan[f"estimated_{key}"] for key in ("step_seconds", "tokens_per_second", "mfu", "days", "gpu_hours")
    )
    print(f"  {seconds:.3g} s a step, {tokens:,.0f} tokens/s, MFU {mfu:.1%}")
    print(f"  {plan['steps']:,} steps: {days:,.2f} days, {hours:,.1f} GPU-hours")
    if plan["estimated_host_bound"]:
        print("Python launches kernels more slowly than the GPUs run them; train.cuda_graphs may help.")


def _print_phases(phases: list[dict[str, Any]]) -> None:
    from megadeep.data.description import shown_epochs

    def row(number: int, phase: dict[str, Any]) -> list[str]:
        days, epochs = phase["estimated_days"], phase["epochs"] or {}
        return [
            str(number),
            f"{phase['first_step']:,}-{phase['last_step']:,}",
            f"{phase['global_batch']:,} × {phase['seq_len']:,}",
            f"{phase['tokens']:,}",
            byte_size(phase["estimated_peak_memory"]),
            "" if days is None else str(timedelta(seconds=round(days * 86400))),
            ", ".join(f"{name} {shown_epochs(count)}" for name, count in epochs.items()),
        ]

    print("\nAll that is of the first phase. On the same ranks, with memory and time by estimate:")
    header = ["phase", "steps", "batch", "tokens", "memory", "time", "epochs"]
    print_table(header, [row(number, phase) for number, phase in enumerate(phases, 1)])
    if phases[0]["estimated_days"] is None:
        print("Time is estimated for H100s only; give --devices or run.device=cuda.")
    if reason := phases[-1].get("epochs_unknown"):
        print(printable(f"The epochs need the data: {reason}"))


def _layers(stage: dict[str, Any]) -> str:
    return ", ".join(
        f"{stack} " + " and ".join(f"{part['first']}-{part['last']}" for part in parts)
        for stack, parts in groupby(stage["layers"], lambda part: part["stack"])
    )
