"""The dry run's arguments and printing."""

import argparse
import os
import sys
from typing import Any

from benchmarks import dry_run
from megadeep import load_config
from megadeep.cli import arguments
from megadeep.cli.output import print_json, print_rows, print_table
from megadeep.config.programme import programme
from megadeep.errors import ReportedError, UserError
from megadeep.plan.gpu_file import find_gpu
from megadeep.plan.ranges import shown_range
from megadeep.text import byte_size
from tests import standin


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.dry_run", description=dry_run.__doc__.split("\n")[0]
    )
    arguments.add_config(parser)
    add, count = parser.add_argument, arguments.whole_number(1)
    add("--devices", metavar="N", type=count, required=True, help="GPUs of the job")
    add("--gpu", metavar="NAME|FILE", default="H100", help="as for `megadeep plan`; default: %(default)s")
    add("--devices-per-node", metavar="N", type=count, help="default: 8, or as in --gpu's file")
    add("--phase", metavar="N", type=count, default=1, help="as the log numbers them; default: %(default)s")
    add("--layer", action="store_true", help="count one layer only, which is quicker")
    arguments.add_json(parser)
    args = parser.parse_intermixed_args()
    try:
        found = _run(args)
    except ReportedError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)
    if args.json:
        print_json(found)
    else:
        _print_layer(found)
        if not args.layer:
            _print_step(found)


def _run(args: argparse.Namespace) -> dict[str, Any]:
    phases = programme(load_config(args.config, args.overrides))
    if args.phase > len(phases):
        raise UserError(f"--phase {args.phase} is beyond the config's {len(phases)} phase(s)")
    config = phases[args.phase - 1].config
    config.layout(args.devices)
    gpu = find_gpu(args.gpu)
    gpu.check_precision(config.train.precision)
    gpu = gpu.in_nodes_of(args.devices_per_node or gpu.best.per_node)
    if reason := standin.build.obstacle():
        raise UserError(reason)
    standin.activate()
    os.environ["DS_ACCELERATOR"] = "cuda"
    from benchmarks.dry_run.summary import job_of, summarise_layer, summarise_step

    job = job_of(config, args.devices)
    return summarise_layer(job, gpu) | ({} if args.layer else summarise_step(job, gpu))


def _print_layer(found: dict[str, Any]) -> None:
    if found["layer"] == "mixture":
        print("All figures are for evenly loaded experts, and the layer is a mixture.")
    print("Counted, for one layer's forward and backward passes over a micro-batch:")
    rows = [
        [
            kernel["kind"],
            kernel["name"],
            kernel["place"],
            f"{kernel['launches']:g}",
            byte_size(kernel["bytes"]),
        ]
        for kernel in found["layer_kernels"]
    ]
    print_table(["kind", "kernel", "from", "launches", "bytes"], rows)
    launches, moved = found["launches_per_layer"], byte_size(found["elementwise_bytes_per_layer"])
    print(f"Besides GEMMs, attention, the fused norm and collectives: {launches:g} launches, {moved}")
    print(f"Activations kept for the backward pass: {found['activation_bytes_per_layer']:,.0f} bytes")
    print(f"Estimated time of the kernels: {shown_range(found, 'estimated_layer_seconds', '.6f')} s")


def _print_step(found: dict[str, Any]) -> None:
    overlapped = found["overlapped_share"]
    waits = "; ".join(f"{count} × {name}" for name, count in found["host_syncs"].items())
    documents = f", with documents of {length:,} tokens" if (length := found["document_length"]) else ""
    print(f"\nCounted, for a step of {found['layout']}{documents}:")
    print_rows(
        {
            "bytes moved for each logit": f"{found['bytes_per_logit']:.1f}",
            "host synchronisations": f"{found['host_syncs_per_step']} ({waits})",
            "data-parallel bytes a parameter": f"{found['data_parallel_bytes_per_parameter']:.2f}",
            "gradient sent during backward": "none to send" if overlapped is None else f"{overlapped:.0%}",
            "peak memory of tensors": ", ".join(map(byte_size, found["peak_memory_by_rank"])),
        }
    )
    if (experts := found["experts"]) and experts["all_to_alls"]:
        sent, calls = byte_size(experts["all_to_all_bytes"]), experts["all_to_alls"]
        print(
            f"The experts' {calls:,} all-to-alls send {sent} from a rank, {experts['overlapped_share']:.0%} "
            f"of it beside GEMMs. By estimate, kernels hide {experts['estimated_hidden_share']:.0%} of "
            "their time."
        )
    print(f"\nEstimated for the {found['gpu']['name']}, from {found['gpu']['basis']}:")
    print_rows(
        {
            "step": shown_range(found, "estimated_step_seconds", ".3f") + " s",
            "host's time for launches": shown_range(found, "estimated_host_seconds", ".3f") + " s",
            "bubble": f"{found['bubble']:.1%}",
            "optimizer's share": f"{found['estimated_optimizer_share']:.1%}",
            "peak memory of a GPU": byte_size(found["estimated_peak_memory"]),
            "tokens/s": shown_range(found, "estimated_tokens_per_second", ",.0f"),
            "MFU": shown_range(found, "estimated_mfu", ".1%"),
        }
    )
    print("\nThe busiest rank's largest items in the best case; transfers may hide behind kernels:")
    rows = [
        [
            item["name"],
            f"{item['calls']:,}",
            byte_size(item["bytes"]),
            f"{1e3 * item['estimated_seconds']:.1f}",
        ]
        for item in found["largest_items"]
    ]
    print_table(["item", "calls", "bytes", "estimated ms"], rows)


if __name__ == "__main__":
    main()
