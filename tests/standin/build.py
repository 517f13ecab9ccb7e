"""Compiles the stand-in, once for each torch and each state of the sources. It imports no torch."""

import fcntl
import functools
import hashlib
import os
import runpy
import shlex
import shutil
import subprocess
import sys
from importlib.machinery import PathFinder
from pathlib import Path

LIBRARY, DRIVER = "libstandin.so", "libcuda.so.1"
_SOURCES = Path(__file__).parent / "csrc"


@functools.cache
def _torch():
    """Its folder, and the names in its version.py."""
    folder = Path(PathFinder.find_spec("torch").origin).parent.resolve()
    return folder, runpy.run_path(str(folder / "version.py"))


def _compiler():
    return shlex.split(os.environ.get("CXX") or "c++")


def obstacle():
    """Why there can be no stand-in here; empty if there can."""
    version = _torch()[1]
    if version["cuda"] or version["hip"]:
        return f"the stand-in GPUs need a CPU build of torch, and {version['__version__']} is a GPU build"
    if sys.platform != "linux":
        return "the stand-in GPUs need Linux"
    return "" if shutil.which(_compiler()[0]) else "the stand-in GPUs need a C++ compiler"


@functools.cache
def built():
    """The folder that holds both libraries."""
    torch, version = _torch()
    sources = b"".join(path.read_bytes() for path in sorted(_SOURCES.iterdir()))
    digest = hashlib.sha256(sources + bytes(torch)).hexdigest()[:16]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "megadeep" / "standin" / f"{version['__version__']}-{digest}"
    if not (folder / LIBRARY).exists():
        folder.mkdir(parents=True, exist_ok=True)
        with open(folder / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (folder / LIBRARY).exists():
                _compile(torch, folder)
    return folder


def _compile(torch, folder):
    shared = [*_compiler(), "-shared", "-fPIC"]
    # Only its name matters: programs take a library that loads by that name for NVIDIA's driver.
    subprocess.run([*shared, "-xc++", os.devnull, f"-Wl,-soname,{DRIVER}", "-o", folder / DRIVER], check=True)
    flags = ["-std=c++20", "-O1", "-w", _SOURCES / "library.cpp", "-o", folder / "unfinished.so"]
    for home in (torch, Path(sys.base_prefix)):  # Conda keeps torch's headers and libraries in the latter.
        if (home / "lib" / "libc10.so").exists():
            flags += [f"-I{home}/include", f"-L{home}/lib", f"-Wl,-rpath,{home}/lib"]
    subprocess.run([*shared, *flags, "-ltorch_cpu", "-lc10"], check=True)
    (folder / "unfinished.so").rename(folder / LIBRARY)


if __name__ == "__main__":
    if reason := obstacle():
        sys.exit(f"error: {reason}")
    built()
