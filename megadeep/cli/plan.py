"""`megadeep plan`."""

import argparse
import sys
from itertools import groupby
from typing import Any

from megadeep.cli import arguments
from megadeep.cli.output import print_json, print_rows, print_table
from megadeep.config.layout import AXES, Layout
from megadeep.errors import RunError, UserError
from megadeep.plan.ranges import shown_range
from megadeep.text import byte_size, printable

_WORTH_FP8 = 1.15  # A smaller speed-up is not worth the rounding.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_config(parser)
    add, count = parser.add_argument, arguments.whole_number(1)
    add("--devices", metavar="N", type=count, help="rank the layouts that fit so many GPUs")
    add(
        "--gpu",
        metavar="NAME|FILE",
        help="A100, H100, H200, B200, 'RTX 4090', or the gpu.json of launch/gpu-check.sh; default: H100",
    )
    add("--device-memory", metavar="SIZE", type=arguments.size, help="of each GPU; default: that of --gpu")
    add("--devices-per-node", metavar="N", type=count, help="default: 8, or as in --gpu's file")
    add(
        "--host-memory",
        metavar="SIZE",
        type=arguments.size,
        help="for each of --devices to offload to; default: 256GB",
    )
    budget = arguments.number(lambda hours: 0 < hours <= 1e12, "above 0 and up to 1e12")
    add("--gpu-hours", metavar="N", type=budget, help="say how many tokens this budget buys")
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> None:
    from megadeep.checkpoint.run_config import load_config
    from megadeep.plan.gpu_file import find_gpu
    from megadeep.plan.search import HOST_MEMORY, Cluster
    from megadeep.plan.summary import plan_config
    from megadeep.runtime.launch import has_gpu_driver

    config, gpu = load_config(args.config, args.overrides), find_gpu("H100" if args.gpu is None else args.gpu)
    per_node = args.devices_per_node or gpu.best.per_node
    gpu = gpu._replace(memory=args.device_memory or gpu.memory).in_nodes_of(per_node)
    cluster = args.devices and Cluster(args.devices, gpu.memory, per_node, args.host_memory or HOST_MEMORY)
    if args.host_memory and not cluster:
        raise UserError("--host-memory limits the search of --devices N, which is not given")
    of_gpus = {"--gpu": args.gpu, "--gpu-hours": args.gpu_hours, "--device-memory": args.device_memory}
    flag = next((flag for flag, value in of_gpus.items() if value), None)
    on_gpu = config.run.device == "cuda" or (
        config.run.device == "auto" and bool(cluster or flag or has_gpu_driver())
    )
    if flag and not on_gpu and not (cluster and flag == "--device-memory"):
        raise UserError(f"{flag} is for GPUs, but run.device=cpu")
    plan = plan_config(config, on_gpu, cluster, gpu, args.gpu_hours)
    (print_json if args.json else _print_plan)(plan)
    if misfit := _misfit(plan):
        sys.stdout.flush()  # The message comes last, also in a pipe.
        raise RunError(misfit)


def _misfit(plan: dict[str, Any]) -> str | None:
    """Why the run cannot be made on these devices, if it cannot."""
    if plan["device_memory"] is None:
        return None
    room = f"{byte_size(plan['device_memory'])} with a tenth to spare"

    def need(layout: dict[str, Any]) -> str:
        return f"needs an estimated {byte_size(layout['estimated_peak_memory'])}"

    def none_fits(leanest: dict[str, Any] | None) -> str:
        why = "no split of the heads, the layers and train.global_batch uses that many devices"
        if leanest:
            why = f"the leanest {need(leanest)}: {' '.join(leanest['overrides'])}"
        if to_fit := plan.get("host_memory_to_fit"):
            why = f"offload would fit the GPUs, but needs {byte_size(to_fit)} of host memory for each"
        host = byte_size(plan["cluster"]["host_memory"]).replace(" ", "")
        return f"no layout fits {plan['cluster']['devices']} × {room}, and --host-memory={host}; {why}"

    misfits = [(number, phase) for number, phase in enumerate(plan.get("phases", ()), 1) if not phase["fits"]]
    if "cluster" in plan:
        if misfits:
            number, phase = misfits[0]
            return f"in phase {number}, {none_fits(phase if phase['layout'] else None)}"
        return None if plan["layouts"] else none_fits(plan["leanest"])
    if not plan["fits"]:
        return (
            f"the config's layout {need(plan)}, and does not fit {room}; give --devices N to find one that "
            "does, or --gpu for larger GPUs"
        )
    if misfits:
        number, phase = misfits[0]
        return (
            f"phase {number} {need(phase)}, and does not fit {room}; let it set a smaller train.micro_batch, "
            "parallel.recompute or another layout, or give --devices N to find one"
        )
    return None


def _print_plan(plan: dict[str, Any]) -> None:
    print_rows(_facts(plan))
    if plan.get("layouts"):
        _print_ranking(plan)
    _print_stages(plan)
    if plan.get("estimated_step_seconds"):
        _print_speed(plan)
    if "phases" in plan:
        _print_phases(plan)
    if plan.get("estimated_budget_tokens") is not None:
        _print_budget(plan)


def _facts(plan: dict[str, Any]) -> dict[str, str]:
    frozen = plan["parameters"] - plan["trained_parameters"]
    active = f"{plan['active_parameters']:,} for each token; the estimates load all experts evenly"
    length, origin = plan["document_length"], plan["document_length_from"]
    return {
        "parameters": f"{plan['parameters']:,}" + f", of which {frozen:,} are frozen" * bool(frozen),
        **({"active": active} if plan["active_parameters"] < plan["parameters"] else {}),
        "vocabulary": f"{plan['vocab_size']:,} ids, from {plan['vocab_size_from']}",
        **({"documents": printable(f"typically {length:,} tokens, from {origin}")} if length else {}),
        **{stack: f"α {c['alpha']:.6f}, β {c['beta']:.6f}" for stack, c in plan["constants"].items()},
        "checkpoint": byte_size(plan["checkpoint_bytes"]),
        "Hugging Face": _export(plan["hf_export"]),
    }


def _export(export: dict[str, Any]) -> str:
    if "refused" in export:
        return f"cannot be exported, because of {' and '.join(export['refused'])}"
    if export["class"]:
        return f"exports as {export['class']}"
    return f"exports with --custom-code, because of {' and '.join(export['obstacles'])}"


def _print_ranking(plan: dict[str, Any]) -> None:
    cluster, layouts = plan["cluster"], plan["layouts"]
    devices = f"{cluster['devices']} × {byte_size(cluster['device_memory'])} with a tenth to spare"
    print(f"\nLayouts that fit {devices}, by estimate, best first:")
    own = plan["own_layout"]

    def row(layout: dict[str, Any]) -> list[str]:
        timed = ["", "does not fit"]
        if layout["fits"]:
            timed = [shown_range(layout, "estimated_mfu", ".0%"), f"{layout['estimated_relative_time']:.2f}"]
        return [
            *_searched(layout).values(),
            byte_size(layout["estimated_peak_memory"]),
            f"{layout['estimated_bubble']:.0%}",
            timed[0],
            timed[1] + " (the config's own)" * (own is not None and _searched(layout) == _searched(own)),
        ]

    is_unlisted = own is not None and _searched(own) not in map(_searched, layouts)
    rows = [row(layout) for layout in layouts + [own] * is_unlisted]
    print_table([*_searched(layouts[0]), "memory", "bubble", "MFU", "time"], rows)
    if own is None:
        print("The config's own layout and batch do not divide among so many devices.")
    if layouts[0]["estimated_bubble"] > 0.25:
        print("So large a bubble means that train.global_batch is too small to keep these devices busy.")
    if all(phase["fits"] for phase in plan.get("phases", ())):
        print(f"\nOverrides for the best:\n  {' '.join(layouts[0]['overrides'])}")


def _searched(layout: dict[str, Any]) -> dict[str, str]:
    """The first phase's values, by their keys' last words."""
    from megadeep.plan.search import as_typed

    return {key.rpartition(".")[2]: as_typed(value) for key, value in layout["settings"].items()}


def _print_stages(plan: dict[str, Any]) -> None:
    layout, stages = plan["layout"], plan["stages"]
    print(
        f"\n{_degrees(layout)} on {plan['device']} in {plan['precision']}: {plan['micro_batches']} "
        f"micro-batch(es) of {layout['micro_batch']} a step, and an estimated bubble of "
        f"{plan['estimated_bubble']:.0%}"
    )
    print("\nEstimated memory of each rank:")
    is_offloaded = any(stage["estimated_memory"]["offloaded"] for stage in stages)
    uses = [use for use in stages[0]["estimated_memory"] if use != "offloaded" or is_offloaded]
    rows = [
        [str(s["stage"]), _layers(s), *(byte_size(s["estimated_memory"][use]) for use in uses)]
        for s in stages
    ]
    print_table(["stage", "layers", *(use.replace("_", " ") for use in uses)], rows)
    if is_offloaded:
        print("The offloaded state is not part of the peak. Each rank needs that much of its host's memory.")
    print(
        "The host copy, for a save in the background, is not part of the peak; without room, a save streams."
    )
    most = {
        link: max(s["estimated_traffic"][link] for s in stages) for link in stages[0]["estimated_traffic"]
    }
    print("\nEstimated traffic that a rank sends in a step, at most:")
    print("  " + ", ".join(f"{link} {byte_size(sent)}" for link, sent in most.items()))


def _print_speed(plan: dict[str, Any]) -> None:
    print(f"\nEstimated speed on the {printable(plan['gpu']['name'])}, from {plan['gpu']['basis']}:")
    forms = {
        "step_seconds": ",.4g",
        "tokens_per_second": ",.0f",
        "mfu": ".1%",
        "days": ",.2f",
        "gpu_hours": ",.1f",
    }
    seconds, tokens, mfu, days, hours = (
        shown_range(plan, f"estimated_{key}", form) for key, form in forms.items()
    )
    print(f"  {seconds} s a step, {tokens} tokens/s, MFU {mfu}")
    print(f"  {plan['steps']:,} steps: {days} days, {hours} GPU-hours")
    print("Plan with the slow end. The fast end is the best case, and neither counts saves or restarts.")
    if "estimated_fp8_speedup" in plan:
        speedup = shown_range(plan, "estimated_fp8_speedup", ".2f")
        print(f"FP8 should be {speedup} times as fast as bf16 on this layout.")
        if plan["estimated_fp8_speedup_range"][1] < _WORTH_FP8:
            cause = "At this sequence length, the model is too narrow"
            if plan["active_parameters"] < plan["parameters"]:
                cause = "Experts stay in bf16, so too little of the model is left"
            print(f"{cause} to gain much from FP8; prefer bf16.")
    if "estimated_fp8_speedup_over_best" in plan:
        speedup = shown_range(plan, "estimated_fp8_speedup_over_best", ".2f")
        print(f"Against the best layout for bf16, which needs less memory, that is {speedup} times.")
    if plan["estimated_host_bound"]:
        remedy = "train.cuda_graphs" if plan["allows_cuda_graphs"] else "a larger train.micro_batch"
        print(f"Python may launch kernels more slowly than the GPUs run them; {remedy} may help.")


def _print_budget(plan: dict[str, Any]) -> None:
    hours, ranks = plan["budget_gpu_hours"], _degrees(plan["layout"]).ranks
    tokens, active = plan["estimated_budget_tokens_range"], plan["active_parameters"]
    kind = "active " * (active < plan["parameters"])
    figures = {
        "billions_range": [each / 1e9 for each in tokens],
        "each_range": [each / active for each in tokens],
    }
    print(
        f"\n{hours:,.10g} GPU-hours, which are {hours / ranks / 24:,.2f} days on {ranks:,} GPU(s), "
        f"buy an estimated {shown_range(figures, 'billions', ',.2f')} billion tokens: "
        f"{shown_range(figures, 'each', ',.1f')} for each {kind}parameter."
    )


def _print_phases(plan: dict[str, Any]) -> None:
    from megadeep.data.description import shown_epochs

    phases = plan["phases"]

    def row(number: int, phase: dict[str, Any]) -> list[str]:
        days, epochs = phase["estimated_days"], phase["epochs"] or {}
        time = "" if days is None else shown_range(phase, "estimated_gpu_hours", ",.1f")
        return [
            str(number),
            f"{phase['first_step']:,}-{phase['last_step']:,}",
            f"{phase['global_batch']:,} × {phase['seq_len']:,}",
            f"{phase['tokens']:,}",
            str(_degrees(phase["layout"])) if phase["layout"] else "none",
            byte_size(phase["estimated_peak_memory"]) if phase["layout"] else "",
            "" if days is None else shown_range(phase, "estimated_mfu", ".0%"),
            "does not fit" if phase["fits"] is False else time,
            ", ".join(f"{name} {shown_epochs(count)}" for name, count in epochs.items()),
        ]

    print("\nAll that is of the first phase. On the same ranks, with memory and time by estimate:")
    header = ["phase", "steps", "batch", "tokens", "layout", "memory", "MFU", "GPU-hours", "epochs"]
    print_table(header, [row(number, phase) for number, phase in enumerate(phases, 1)])
    for number, phase in enumerate(phases, 1):
        if phase["document_length"] not in (None, plan["document_length"]):
            print(f"In phase {number}, documents count as {phase['document_length']:,} tokens long.")
    if plan["device"] == "cpu":
        print("Time is estimated for GPUs only; give --gpu or --devices.")
    if reason := phases[-1].get("epochs_unknown"):
        print(printable(f"The epochs need the data: {reason}"))


def _degrees(layout: dict[str, Any]) -> Layout:
    return Layout(**{axis: layout[axis] for axis in (*AXES, "expert")})


def _layers(stage: dict[str, Any]) -> str:
    return ", ".join(
        f"{stack} " + " and ".join(f"{part['first']}-{part['last']}" for part in parts)
        for stack, parts in groupby(stage["layers"], lambda part: part["stack"])
    )
