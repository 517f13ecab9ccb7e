"""The parts that set a host up: an offline install beside its torch, and `megadeep doctor`."""

import hashlib
import json
import site
import sysconfig
import venv
from pathlib import Path

from benchmarks.gpu_check.part import CHECKOUT, Failed, Part, Skipped

_BUILD_INFO = "import json, megadeep.ops; print(json.dumps(megadeep.ops.build_info()))"


def install(part: Part) -> None:
    """Into a scratch environment that sees the host's packages, and changes none of them."""
    host, bundle, folder = part.options.host, part.options.bundle, part.options.python.parents[1]
    if bundle is None:
        raise Skipped("no --bundle was given, so the installed megadeep is used")
    stamp, inputs = folder / "installed", _fingerprint(bundle, repr(host))
    part.figures |= {"environment": str(folder), "built for": host.architecture}
    if not (stamp.exists() and stamp.read_text() == inputs):
        stamp.unlink(missing_ok=True)
        _build(part, bundle, folder)
    _check_extension(part, folder)
    stamp.write_text(inputs)


def _build(part: Part, bundle: Path, folder: Path) -> None:
    venv.create(folder, symlinks=True)
    # Not --system-site-packages, which would miss a torch that is itself in a virtual environment.
    hosts = [*([site.getusersitepackages()] if site.ENABLE_USER_SITE else []), *site.getsitepackages()]
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    (packages / "host.pth").write_text("".join(f"import site; site.addsitedir({path!r})\n" for path in hosts))
    pip = "-m", "pip", "install", "--no-index", "--find-links", bundle
    part.run("requirements", *pip, "--requirement", bundle / "requirements.txt")
    target = {"TORCH_CUDA_ARCH_LIST": part.options.host.architecture}
    only_ours = "--no-deps", "--no-build-isolation", "--force-reinstall"
    part.run("megadeep", *pip, *only_ours, "--verbose", CHECKOUT, environment=target)


def _check_extension(part: Part, folder: Path) -> None:
    """pip succeeds even if the kernels do not compile, and the parts look in the checkout first."""
    build = json.loads(part.run("extension", "-c", _BUILD_INFO).splitlines()[-1])
    if build["extension"] is None:
        raise Failed(build["missing"]["extension"])
    if not Path(build["extension"]).resolve().is_relative_to(folder):
        raise Failed(f"{build['extension']} is loaded in place of the build in {folder}")
    if reason := build["missing"].get("cuda"):
        raise Failed(f"the CUDA kernels were not built: {reason}")


def _fingerprint(bundle: Path, host: str) -> str:
    sources = [CHECKOUT / "setup.py", bundle / "requirements.txt", *sorted((CHECKOUT / "csrc").rglob("*.*"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources) + host.encode()).hexdigest()


def doctor(part: Part) -> None:
    """Every GPU loads the CUDA kernels, and they pass their self-check."""
    report = json.loads(part.run("doctor", "-m", "megadeep", "doctor", "--json"))
    part.figures |= report["versions"] | {"extension": report["build"]["extension"]}
    gpus = [device for device in report["devices"] if device["device"].startswith("cuda")]
    part.figures |= {"kernels": gpus[0]["kernels_reason"], "optimizer": gpus[0]["optimizer"]}
    for gpu in gpus:
        if gpu["self_check"] != "passed":
            raise Failed(f"{gpu['device']}: {gpu['kernels_reason']}")
