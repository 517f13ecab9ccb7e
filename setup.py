"""Builds the extension `_megadeep_native`. Whatever cannot be built is left out, and the reason is kept.

MEGADEEP_SKIP_CUDA=1 leaves out the CUDA kernels. TORCH_CUDA_ARCH_LIST picks their architectures.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pybind11
from setuptools import Extension, find_namespace_packages, setup
from setuptools.command.build_ext import build_ext

MODULE = "_megadeep_native"
CXX_FLAGS = ["-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden", "-fno-math-errno"]
NVCC_FLAGS = ["-std=c++17", "-O3", "-Xcompiler=-fPIC,-fvisibility=hidden", "--threads=0"]
X86_FLAGS = {
    "avx2": ["-DMEGADEEP_AVX2", "-mavx2", "-mfma", "-mf16c"],
    "avx512": ["-DMEGADEEP_AVX512", "-mavx512f", "-mfma"],
}
X86_BF16_FLAGS = ["-DMEGADEEP_AVX512_BF16", "-mavx512f", "-mavx512bw", "-mavx512bf16", "-mfma"]
CUDA_SOURCES = [f"csrc/cuda/{name}.cu" for name in ("kernels", "elementwise", "streams", "experts", "fp8")]
DEFAULT_ARCHITECTURES = ["80", "90", "100"]


class BuildFailure(Exception):
    """The message says, in one line, why a part of the extension is missing."""


def run(*command: str | Path) -> str:
    words = [str(word) for word in command]
    print(shlex.join(words), flush=True)
    try:
        result = subprocess.run(
            words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
        )
    except OSError as error:
        raise BuildFailure(f"{words[0]} could not be run: {error.strerror}") from error
    print(result.stdout, end="")
    if result.returncode != 0:
        lines = result.stdout.strip().splitlines() or [f"exit status {result.returncode}"]
        cause = next((line for line in lines if re.search("error|fatal", line)), lines[-1])
        raise BuildFailure(f"{words[0]} failed: {cause.strip()}")
    return result.stdout


def cxx(*arguments: str | Path) -> None:
    compiler = os.environ.get("CXX") or sysconfig.get_config_var("CXX") or "c++"
    run(*shlex.split(compiler), *CXX_FLAGS, *shlex.split(os.environ.get("CXXFLAGS", "")), *arguments)


def find_nvcc() -> str | None:
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    candidates = [*(f"{home}/bin/nvcc" for home in homes if home), "nvcc", "/usr/local/cuda/bin/nvcc"]
    return next(filter(None, map(shutil.which, candidates)), None)


def cuda_targets(nvcc: str) -> list[str]:
    """What to compile for, such as ["sm_80", "sm_90", "compute_90"]; a `compute` target is PTX."""
    requested = os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split()
    if not requested:
        known = run(nvcc, "--list-gpu-code").split()
        numbers = [number for number in DEFAULT_ARCHITECTURES if f"sm_{number}" in known]
        if not numbers:
            raise BuildFailure(f"{nvcc} knows none of the default architectures; set TORCH_CUDA_ARCH_LIST")
        return [*(f"sm_{number}" for number in numbers), f"compute_{numbers[-1]}"]
    targets = []
    for entry in requested:
        match = re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", entry)
        if not match:
            raise BuildFailure(f"TORCH_CUDA_ARCH_LIST holds {entry!r}; write entries like 8.0 or 9.0+PTX")
        targets.append(f"sm_{match[1]}{match[2]}")
        if match[3]:
            targets.append(f"compute_{match[1]}{match[2]}")
    return list(dict.fromkeys(targets))


def gencode_flags(targets: list[str]) -> list[str]:
    # One flag per architecture, so that its machine code and its PTX share a compilation.
    codes: dict[str, list[str]] = {}
    for target in targets:
        codes.setdefault(target.partition("_")[2], []).append(target)
    return [f"-gencode=arch=compute_{number},code=[{','.join(code)}]" for number, code in codes.items()]


def cuda_runtime_flags(nvcc: str) -> list[str]:
    """Links the runtime statically and privately: no CUDA is needed to import, and PyTorch's cannot clash."""
    # nvcc may be a wrapper script far from its toolkit, so ask it how it would link.
    plan = run(nvcc, "--dryrun", "placeholder.o")
    folders = re.findall(r'"-L([^"]+)"', plan) + [f"{top}/lib" for top in re.findall(r"TOP=(.+)", plan)]
    search = [f"-L{folder}" for folder in dict.fromkeys(folders)]
    return [*search, "-lcudart_static", "-ldl", "-lrt", "-lpthread", "-Wl,--exclude-libs,ALL"]


def compile_cuda(folder: Path) -> tuple[list[str | Path], list[str]]:
    """Returns the linker's arguments and the targets compiled for."""
    if os.environ.get("MEGADEEP_SKIP_CUDA", "0") not in ("", "0"):
        raise BuildFailure("MEGADEEP_SKIP_CUDA was set at install time")
    nvcc = find_nvcc()
    if nvcc is None:
        raise BuildFailure("nvcc was not found at install time")
    targets = cuda_targets(nvcc)
    objects = {source: folder / f"{Path(source).name}.o" for source in CUDA_SOURCES}
    for source, output in objects.items():
        run(nvcc, *NVCC_FLAGS, *gencode_flags(targets), "-c", source, "-o", output)
    link_arguments: list[str | Path] = [*objects.values(), *cuda_runtime_flags(nvcc)]
    # A trial link, so that a missing runtime library costs the CUDA kernels only.
    cxx("-shared", *link_arguments, "-o", folder / "cuda_trial.so")
    return link_arguments, targets


def openmp_flags(folder: Path) -> list[str]:
    source = folder / "openmp_trial.cpp"
    source.write_text("#include <omp.h>\nint main() { return omp_get_max_threads(); }\n")
    cxx("-fopenmp", source, "-o", folder / "openmp_trial")
    return ["-fopenmp"]


def vector_variants(folder: Path) -> tuple[dict[str, list[str]], str]:
    """The flags of each instruction set, and why the compiler lacks the newest one, as GCC before 10 does."""
    variants: dict[str, list[str]] = {"baseline": []}
    if not sysconfig.get_platform().endswith("x86_64"):
        return variants, ""
    try:
        cxx(*X86_BF16_FLAGS, "-x", "c++", "-c", os.devnull, "-o", folder / "bf16_trial.o")
    except BuildFailure as failure:
        return variants | X86_FLAGS, str(failure)
    return variants | X86_FLAGS | {"avx512_bf16": X86_BF16_FLAGS}, ""


def compile_vector_code(folder: Path, variants: dict[str, list[str]]) -> list[Path]:
    """Objects for each instruction set. The module picks among them at run time."""

    def compile_one(name: str, source: str) -> Path:
        output = folder / f"{source}_{name}.o"
        cxx(*variants[name], "-c", f"csrc/cpu/{source}.cpp", "-o", output)
        return output

    units = [(name, "branches") for name in variants]
    without_products = [name for name in variants if name != "avx512_bf16"]
    sources = "rows", "elementwise", "streams", "experts", "fp8"
    units += [(name, source) for name in without_products for source in sources]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(lambda unit: compile_one(*unit), units))


def build_module(folder: Path, binary: Path) -> None:
    facts: dict[str, str | int] = {"OPENMP_MISSING": "", "CUDA_MISSING": "", "CUDA_ARCHITECTURES": ""}
    variants, facts["AVX512_BF16_MISSING"] = vector_variants(folder)
    facts["WITH_AVX512_BF16"] = int("avx512_bf16" in variants)
    link_arguments: list[str | Path] = [*compile_vector_code(folder, variants)]
    try:
        link_arguments += openmp_flags(folder)
    except BuildFailure as failure:
        facts["OPENMP_MISSING"] = str(failure)
    try:
        cuda_arguments, targets = compile_cuda(folder)
        link_arguments += cuda_arguments
        facts["CUDA_ARCHITECTURES"] = " ".join(targets)
    except BuildFailure as failure:
        print(f"warning: building without the CUDA kernels: {failure}", file=sys.stderr)
        facts["CUDA_MISSING"] = str(failure)
    facts["WITH_CUDA"] = int(not facts["CUDA_MISSING"])
    defines = [f"#define MEGADEEP_{name} {json.dumps(value)}\n" for name, value in facts.items()]
    (folder / "build_facts.h").write_text("".join(defines))

    includes = [f"-I{path}" for path in (folder, pybind11.get_include(), sysconfig.get_path("include"))]
    if sys.platform == "darwin":
        link_arguments += ["-undefined", "dynamic_lookup"]
    link_arguments += shlex.split(os.environ.get("LDFLAGS", ""))
    sources = ["csrc/bindings.cpp", "csrc/cpu/blocks.cpp", "csrc/cpu/kernels.cpp"]
    cxx("-shared", *includes, *sources, *link_arguments, "-o", binary)


class BuildNative(build_ext):
    """Installs the binary or, failing that, a Python module of the same name that raises the reason."""

    def run(self) -> None:
        folder = Path(self.build_temp)
        binary = Path(self.get_ext_fullpath(MODULE))
        explanation = binary.with_name(f"{MODULE}.py")
        folder.mkdir(parents=True, exist_ok=True)
        binary.parent.mkdir(parents=True, exist_ok=True)
        try:
            build_module(folder, folder / binary.name)
        except BuildFailure as failure:
            print(f"warning: megadeep will run on plain PyTorch: {failure}", file=sys.stderr)
            binary.unlink(missing_ok=True)
            reason = f"it was not compiled at install time, because {failure}"
            explanation.write_text(f"raise ImportError({reason!r})\n")
        else:
            explanation.unlink(missing_ok=True)
            binary.unlink(missing_ok=True)  # a running process keeps the old file
            shutil.move(folder / binary.name, binary)


if __name__ == "__main__":
    beside = [f"megadeep.{folder}" for folder in ("configs", "launch") if Path(folder).is_dir()]
    setup(
        packages=[*find_namespace_packages(include=["megadeep", "megadeep.*"]), *beside],
        ext_modules=[Extension(MODULE, sources=["csrc/bindings.cpp"], optional=True)],
        cmdclass={"build_ext": BuildNative},
    )
