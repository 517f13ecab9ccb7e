"""`megadeep doctor`."""

import argparse
import os
import statistics
from typing import Any

from megadeep.cli import arguments
from megadeep.cli.output import print_json, print_rows
from megadeep.runtime.launch import launch_from
from megadeep.text import byte_size

_SLOW_BELOW = 0.5  # of the median of its kind


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_config(parser, optional=True)
    arguments.add_json(parser)
    parser.epilog = (
        "Under a launcher it measures the links of CONFIG's layout, or else those in and between hosts."
    )


def run(args: argparse.Namespace) -> int:
    from megadeep.checkpoint.run_config import load_config
    from megadeep.doctor.diagnosis import diagnose, diagnose_job
    from megadeep.runtime.watchdog import end_with_the_job

    if (launch := launch_from(os.environ)) is None:
        if args.config:
            load_config(args.config, args.overrides)
        report = diagnose()
    else:
        end_with_the_job()
        report = diagnose_job(
            lambda: load_config(args.config, args.overrides) if args.config else None, launch
        )
        if launch.rank:
            return 0
    if args.json:
        print_json(report)
    else:
        print_rows(_rows(report) | (_job_rows(report) if launch else {}))
    devices = report["devices"] + report.get("ranks", [])
    failed = any(device["self_check"].startswith("failed") for device in devices)
    return int(failed or not all(link["intact"] for link in report.get("links", [])))


def _rows(report: dict[str, Any]) -> dict[str, str]:
    build, missing = report["build"], report["build"]["missing"]
    absent = missing.get("cuda") or missing.get("extension")
    rows = {
        "versions": ", ".join(f"{name} {version}" for name, version in report["versions"].items()),
        "collectives": ", ".join(report["backends"]),
        "extension": build["extension"] or f"none: {missing['extension']}",
        "vector instructions": build["vector_instructions"] or "PyTorch's own",
        "CUDA kernels": ", ".join(build["cuda_architectures"]) or f"none: {absent}",
        "Apex": report["apex"]["reason"],
    }
    if "avx512_bf16" in missing:
        rows["vector instructions"] += f" (avx512_bf16 was not built: {missing['avx512_bf16']})"
    for device in report["devices"]:
        label = device["device"]
        rows[label] = f"{device['name']}, {byte_size(device['memory'])}"
        rows[f"{label} kernels"] = f"{device['kernels']} ({device['kernels_reason']})"
        rows[f"{label} self-check"] = device["self_check"]
        rows[f"{label} optimizer"] = device["optimizer"]
    return rows


def _job_rows(report: dict[str, Any]) -> dict[str, str]:
    rows, ranks = {"layout": " × ".join(f"{k} {v}" for k, v in report["layout"].items())}, report["ranks"]
    for number, rank in enumerate(ranks):
        state = f"{rank['kernels']} kernels, self-check {rank['self_check']}"
        rows[f"rank {number}"] = f"{rank['device']} on {rank['host']}: {state}"
    for link in sorted(report["links"], key=lambda link: link["kind"]):
        speed, members = link["bytes_per_second"], link["ranks"]
        usual = statistics.median(x["bytes_per_second"] for x in report["links"] if x["kind"] == link["kind"])
        hosts = ", ".join(dict.fromkeys(ranks[member]["host"] for member in members))
        flag = "; WRONG VALUES" if not link["intact"] else "; SLOW" if speed < _SLOW_BELOW * usual else ""
        label = ",".join(map(str, members if len(members) <= 4 else [*members[:2], "…", members[-1]]))
        figures = f"{byte_size(speed)}/s, {link['round_trip_seconds'] * 1e6:,.0f} µs"
        rows[f"{link['kind']} {label}"] = f"{figures} ({hosts}){flag}"
    return rows
