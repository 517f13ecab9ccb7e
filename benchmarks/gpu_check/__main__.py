"""Accepts a GPU host, and writes its figures and logs to OUT. See docs/gpus.md."""

import argparse
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path

from benchmarks.gpu_check import correctness, install, layouts, long_context, mixture, rates, speed, switches
from benchmarks.gpu_check.host import find_host
from benchmarks.gpu_check.part import CHECKOUT, Failed, Options, Part, Skipped
from benchmarks.gpu_check.sizes import FULL, SMALL
from benchmarks.gpu_check.summary import Summary

# Each with its share of the time. What a part leaves unspent goes to the next.
PARTS: dict[str, tuple[Callable[[Part], None], int]] = {
    "install": (install.install, 115),
    "doctor": (install.doctor, 20),
    "losses": (correctness.losses, 35),
    "resume": (correctness.resume, 50),
    "tests": (correctness.tests, 50),
    "rates": (rates.rates, 15),
    "profile": (speed.profile, 25),
    "fused-op": (speed.fused_op, 35),
    "deep-1b": (speed.large_model, 65),
    "narrow": (speed.narrow_model, 45),
    "layouts": (layouts.layouts, 40),
    "mixture": (mixture.mixture, 50),
    "long-context": (long_context.long_context, 45),
    "fp8-zero": (switches.fp8_and_zero, 4),
    "switches": (switches.switches, 5),
}
SECONDS = sum(share for _, share in PARTS.values())


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("launch/gpu-check.sh", description=__doc__)
    add = parser.add_argument
    add("out", metavar="OUT", type=Path)
    add("parts", metavar="PART", nargs="*", help=f"only these, of: {', '.join(PARTS)}")
    add("--bundle", metavar="DIR", type=Path, help="install from this folder, made by launch/bundle.sh")
    add(
        "--venv",
        metavar="DIR",
        type=Path,
        default=CHECKOUT / "build/gpu-check",
        help="where to install the bundle; default: build/gpu-check in the checkout",
    )
    add("--text", metavar="FILE", type=Path, help="to train on; default: builtin:python-docs")
    add("--seconds", type=int, default=SECONDS, help="the limit for all parts; default: %(default)s")
    add("--small", action="store_true", help="shrink every part, for a rehearsal")
    args = parser.parse_intermixed_args()
    if unknown := [name for name in args.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}; the parts are {', '.join(PARTS)}")
    if args.bundle and not (args.bundle / "requirements.txt").is_file():
        parser.error(f"--bundle {args.bundle} has no requirements.txt; make it with launch/bundle.sh")
    if args.text and not args.text.is_file():
        parser.error(f"--text {args.text} is not a file")
    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make the folder {args.out}: {error.strerror}")
    return args


def outcome(check: Callable[[Part], None], part: Part) -> tuple[str, str]:
    """The status and its reason. Whatever goes wrong in one part, the others still run."""
    try:
        check(part)
    except Skipped as reason:
        return "skipped", str(reason)
    except Failed as reason:
        return "failed", str(reason)
    except Exception as error:
        (part.out / "traceback.txt").write_text(traceback.format_exc())
        return "failed", f"the check itself failed: {error!r}"
    finally:
        part.close()
    return "passed", ""


def main() -> int:
    args, deadline = parse_arguments(), time.monotonic()
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # Unwinding ends the part's processes.
        signal.signal(stop, lambda number, frame: sys.exit(128 + number))
    options = Options(
        host=find_host(),
        sizes=SMALL if args.small else FULL,
        text=str(args.text.resolve()) if args.text else "builtin:python-docs",
        bundle=args.bundle and args.bundle.resolve(),
        python=args.venv.resolve() / "bin/python" if args.bundle else Path(sys.executable),
    )
    wanted = {*args.parts, *(["install"] if args.bundle else [])} if args.parts else PARTS
    chosen = {name: PARTS[name] for name in PARTS if name in wanted}
    summary, failed = Summary(args.out, options), []
    print(summary.heading(), end="\n\n", flush=True)
    for name, (check, share) in chosen.items():
        deadline += args.seconds * share / sum(share for _, share in chosen.values())
        began, out = time.monotonic(), args.out.resolve() / f"part-{name}"
        if (out / "commands.txt").exists():  # The logs of this part's last run.
            shutil.rmtree(out)
        out.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="megadeep-gpu-check-") as scratch:
            status, reason = outcome(check, part := Part(options, out, Path(scratch), deadline))
        print(
            summary.add(name, status, reason, time.monotonic() - began, part.figures), end="\n\n", flush=True
        )
        failed += [name] if status == "failed" else []
    print(f"failed: {', '.join(failed)}" if failed else "no part failed", f"(see {args.out / 'summary.md'})")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
