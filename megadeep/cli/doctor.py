"""`megadeep doctor`."""

import argparse
from typing import Any

from megadeep.cli.output import print_json, print_rows
from megadeep.text import byte_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON value")


def run(args: argparse.Namespace) -> int:
    from megadeep.train.diagnosis import diagnose

    report = diagnose()
    if args.json:
        print_json(report)
    else:
        print_rows(_rows(report))
    return int(any(device["self_check"].startswith("failed") for device in report["devices"]))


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
    for device in report["devices"]:
        label = device["device"]
        rows[label] = f"{device['name']}, {byte_size(device['memory'])}"
        rows[f"{label} kernels"] = f"{device['kernels']} ({device['kernels_reason']})"
        rows[f"{label} self-check"] = device["self_check"]
        rows[f"{label} optimizer"] = device["optimizer"]
    return rows
