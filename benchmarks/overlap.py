"""What hiding the data ranks' transfers gains on a slow link.

    python -m benchmarks.overlap [--baseline DIR] [--precision fp32] [key=value ...]

Two CPU ranks train in two network namespaces, so it needs root, `ip` and `tc`. The peer is
`parallel.overlap=false` or, with --baseline, another built checkout of megadeep. The link is slowed until the
peer's transfers are a third of its step. Times are medians, with the quartiles in brackets.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.runs import MEGADEEP, PUBLISHED, Settings, events, print_table, words
from benchmarks.turns import Contender, warmed_up

SETTINGS: Settings = {
    "model.layers": 16,
    "model.hidden": 256,
    "model.heads": 4,
    "data.seq_len": 128,
    "train.global_batch": 16,
    "train.micro_batch": 8,
    "train.steps": 10**6,
    "train.eval_every": 0,
    "monitor.layers_every": 0,
    "parallel.data": 2,
    "run.device": "cpu",
    "run.silence_seconds": 600,  # A contender sleeps during the others' turns.
    "run.stall_seconds": 600,
}
HOSTS = [f"megadeep-overlap-{os.getpid()}-{rank}" for rank in range(2)]
ADDRESSES = ["10.78.0.1", "10.78.0.2"]


def sh(command: str) -> str:
    job = subprocess.run(command.split(), capture_output=True, text=True)
    if job.returncode:
        raise SystemExit(f"`{command}` failed: {job.stderr.strip()}")
    return job.stdout


@contextmanager
def two_hosts() -> Iterator[None]:
    with ExitStack() as cleanup:
        for host in HOSTS:
            sh(f"ip netns add {host}")
            cleanup.callback(sh, f"ip netns delete {host}")
        sh(f"ip -n {HOSTS[0]} link add eth0 type veth peer eth0 netns {HOSTS[1]}")
        for host, address in zip(HOSTS, ADDRESSES, strict=True):
            sh(f"ip -n {host} address add {address}/24 dev eth0")
            for device in ("lo", "eth0"):
                sh(f"ip -n {host} link set {device} up")
        yield


def limit_link(bytes_per_second: float) -> None:
    shaper = f"tbf rate {bytes_per_second:.0f}bps burst 512kb limit 32mb"
    for host in HOSTS:
        sh(f"tc -n {host} qdisc replace dev eth0 root {shaper}")


def bytes_sent() -> int:
    """By both hosts."""
    counters = json.loads(sh(f"ip -n {HOSTS[0]} -json -statistics link show eth0"))[0]["stats64"]
    return counters["tx"]["bytes"] + counters["rx"]["bytes"]


def contender(
    name: str, folder: Path, port: int, overrides: list[str], checkout: Path | None = None
) -> Contender:
    command = [*MEGADEEP, "train", PUBLISHED, *words(SETTINGS | {"run.dir": folder}), *overrides]
    shared = {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": str(port)}
    shared |= {"GLOO_SOCKET_IFNAME": "eth0", "OMP_NUM_THREADS": "1"}
    shared |= {"PYTHONPATH": str(checkout.resolve()), "PYTHONSAFEPATH": "1"} if checkout else {}
    ranks = [
        (["ip", "netns", "exec", host, *command], shared | {"RANK": str(rank)})
        for rank, host in enumerate(HOSTS)
    ]
    return Contender(name, folder, ranks)


def on_the_fast_link(each: Contender, steps: int) -> tuple[float, float]:
    """The seconds of a step, and the bytes that a rank sends in it."""
    before = bytes_sent()
    seconds = each.run(steps)
    return statistics.median(seconds), (bytes_sent() - before) / 2 / (steps + 1)


def slow_the_link(peer: Contender, seconds: float, sent: float, steps: int) -> float:
    """Until the peer's step of `seconds` takes half as long again. Returns the bytes a second."""
    limit_link(sent / (seconds / 2))
    # Some of the time on the wire passes while the CPU copies, which it did on the fast link too.
    missing = 1.5 * seconds - statistics.median(peer.run(steps))
    limit_link(rate := sent / max(seconds / 2 + missing, seconds / 4))
    return rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--baseline", type=Path, help="a checkout with its extension built in place")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="bf16")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=3, help="timed in each round")
    args = parser.parse_args()
    overrides = [f"train.precision={args.precision}", *args.overrides]
    with tempfile.TemporaryDirectory() as folder, two_hosts():
        contenders = [
            contender("megadeep", Path(folder, "on"), 29501, overrides),
            contender("overlap off", Path(folder, "off"), 29502, [*overrides, "parallel.overlap=false"]),
        ]
        if args.baseline:
            contenders.append(
                contender("baseline", Path(folder, "baseline"), 29503, overrides, args.baseline)
            )
        with warmed_up(contenders):
            fast = [on_the_fast_link(each, 2 * args.steps) for each in contenders]
            rate = slow_the_link(contenders[-1], *fast[-1], args.steps)
            for _ in range(args.rounds):
                for each in contenders:
                    each.seconds += each.run(args.steps)
        parameters = events(contenders[0].folder, "start")[0]["parameters"]
    print(f"{parameters:,} parameters in {args.precision}, on a link slowed to {8e-6 * rate:,.0f} Mbit/s")
    print_table(
        [
            "contender",
            "bytes a parameter",
            "fast link, s",
            "slow link, s",
            "lost to the link",
            "over megadeep's",
        ],
        [
            [
                each.name,
                f"{2 * sent / parameters:.1f}",  # Of two ranks, each sends half.
                f"{seconds:.3f}",
                str(each),
                f"{1 - seconds / each.median:.0%}",
                f"{each.median / contenders[0].median:.2f}",
            ]
            for each, (seconds, sent) in zip(contenders, fast, strict=True)
        ],
    )


if __name__ == "__main__":
    main()
