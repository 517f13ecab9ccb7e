"""Collects the wheels that a host with torch but no network needs, and megadeep's source."""

import argparse
import json
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
NOT_FOR_TRAINING = ("huggingface-hub", "plotly", "pyarrow")
SETUPTOOLS = "setuptools<82"  # Some releases of torch accept no newer one.
NEWEST_GLIBC = 28  # torch's own wheels need 2.28, so the host has it.
# A line of `pip freeze` or `pip list`. One that gives a URL has a version only if that names a wheel.
INSTALLED = re.compile(r"^([A-Za-z0-9][\w.-]*)(?:==|[ \t]+| @ \S*/\w+-(?=[^/]*\.whl))(\d[\w.!+]*)", re.M)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bundle.sh", description=__doc__)
    parser.add_argument("dir", type=Path, metavar="DIR", help="a new or empty folder")
    parser.add_argument(
        "--python", default="{}.{}".format(*sys.version_info), help="the host's Python (default: %(default)s)"
    )
    parser.add_argument(
        "--machine", default=platform.machine(), help="the host's `uname -m` (default: %(default)s)"
    )
    parser.add_argument(
        "--have", type=Path, metavar="FREEZE", help="the host's `pip list --format=freeze`: leave those out"
    )
    parser.add_argument("--lean", action="store_true", help="leave out what only plots and Parquet need")
    args = parser.parse_args()
    if not (ROOT / "pyproject.toml").exists():
        parser.error("it needs a checkout of megadeep, or the source that an earlier bundle holds")
    if not re.fullmatch(r"3\.(1[1-9]|[2-9]\d)(\.\d+)?", args.python):
        parser.error(f"--python takes a version of 3.11 or newer, not {args.python!r}")
    if args.dir.exists() and (not args.dir.is_dir() or any(args.dir.iterdir())):
        parser.error(f"{args.dir} must be a new or empty folder")
    try:
        args.installed = dict(INSTALLED.findall(args.have.read_text("utf-8-sig"))) if args.have else {}
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {args.have} as UTF-8 text: {error}")
    if args.have and not args.installed:
        parser.error(f"{args.have} has no line such as numpy==2.1.0; use `pip list --format=freeze`")
    return args


def pretend_host(folder: Path, installed: dict[str, str], python: str, machine: str) -> Path:
    """An interpreter under which pip resolves as it will on the host: it has those packages, in name only."""
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/python*/site-packages")
    # pip's --python-version and --platform do not reach conditions such as `python_version < "3.12"`.
    parts = (*python.split("."), "0")[:3]
    facts = {"python_version_tuple": parts, "python_version": ".".join(parts), "machine": machine}
    lines = [f"import platform; platform.{name} = lambda: {value!r}\n" for name, value in facts.items()]
    (site / "host.pth").write_text("".join(lines))
    for name, version in installed.items():
        record = site / f"{re.sub(r'[-.]', '_', name)}-{version}.dist-info"
        record.mkdir()
        (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    return folder / "bin/python"


def run(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        sys.exit(f"{done.stdout}{done.stderr}bundle.sh: error: the step above failed, so nothing was written")
    return done.stdout


def main() -> None:
    args = parse_arguments()
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    project, build = settings["project"], [*settings["build-system"]["requires"], SETUPTOOLS]
    needs = [
        need for need in project["dependencies"] if not (args.lean and need.startswith(NOT_FOR_TRAINING))
    ]
    needs += project["optional-dependencies"]["test"]
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(5, NEWEST_GLIBC + 1))]
    target = [f"--python-version={args.python}", *(f"--platform={tag}_{args.machine}" for tag in tags)]

    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        python, built, out = scratch / "tools/bin/python", scratch / "built", scratch / "out"
        target += ["--only-binary=:all:", f"--find-links={built}"]
        run(sys.executable, "-m", "venv", scratch / "tools")
        pip: list[str | Path] = [python, "-I", "-m", "pip", "--quiet"]
        run(*pip, "install", "pip>=24", "build")
        print("building DeepSpeed's wheel and megadeep's source archive", flush=True)
        # DeepSpeed is published as source. Built where it sees no torch, it is pure Python and fits any host.
        deepspeed = next(need for need in needs if need.startswith("deepspeed"))
        run(*pip, "wheel", "--no-deps", "--use-pep517", f"--wheel-dir={built}", deepspeed)
        run(python, "-I", "-m", "build", "--sdist", f"--outdir={out}", ROOT)

        print(f"collecting wheels for Python {args.python} on {args.machine}", flush=True)
        host = pretend_host(scratch / "host", args.installed | {"torch": "2.8"}, args.python, args.machine)
        report = scratch / "report.json"
        plan = ["install", "--dry-run", f"--report={report}", f"--constraint={scratch / 'limits.txt'}"]
        (scratch / "limits.txt").write_text(SETUPTOOLS)
        run(*pip, f"--python={host}", *plan, *target, *needs)
        missing = [item["metadata"] for item in json.loads(report.read_text("utf-8"))["install"]]
        # pip builds in an environment of its own, so the build's wheels go in whatever the host has.
        pins = [f"{found['name']}=={found['version']}" for found in missing]
        run(*pip, "download", "--no-deps", f"--dest={out}", *target, *build, *pins)
        (out / "requirements.txt").write_text("\n".join([*needs, *settings["build-system"]["requires"], ""]))
        shutil.copytree(out, args.dir, dirs_exist_ok=True)

    size = sum(path.stat().st_size for path in args.dir.iterdir())
    install = f"pip install --no-index --find-links {args.dir}"
    print(f"{args.dir}: {len(list(args.dir.glob('*.whl')))} wheels, {size / 1e6:.1f} MB. On the host:")
    print(
        f"  {install} -r {args.dir / 'requirements.txt'}\n  {install} --no-deps --no-build-isolation megadeep"
    )


if __name__ == "__main__":
    main()
