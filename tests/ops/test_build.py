"""Installing from the sdist with tools missing, and what nvcc makes of the kernels."""

import json
import os
import platform
import re
import runpy
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
import torch

from megadeep.ops import native

ROOT = Path(__file__).parents[2]
SETUP = runpy.run_path(str(ROOT / "setup.py"))
REPORT = """
import json, sys, torch
# An editable install would offer the checkout's own binary.
sys.meta_path = [finder for finder in sys.meta_path if "editable" not in repr(finder).lower()]
from megadeep import ops
ops.residual_norm(torch.ones(2, 8), torch.ones(2, 8), torch.ones(8), None, 2.0)
status = ops.check_kernels("cpu", 8, torch.float32, "auto")._asdict()
on_cuda = ops.check_kernels("cuda:0", 8, torch.float32, "auto")
print(json.dumps(status | ops.build_info() | {"cuda": on_cuda.reason}))
"""


def python(*arguments, cwd, **environment):
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    for name in ("megadeep", "csrc", "configs"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md"):
        shutil.copy(ROOT / name, folder)
    python("-c", "from setuptools import build_meta; build_meta.build_sdist('dist')", cwd=folder)
    return next((folder / "dist").iterdir())


def install_and_report(sdist, folder, **environment):
    shutil.unpack_archive(sdist, folder / "source")
    source = next((folder / "source").iterdir())
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    python("-c", build, cwd=source, **environment)
    with zipfile.ZipFile(next((source / "dist").iterdir())) as wheel:
        wheel.extractall(folder / "site")
    return json.loads(python("-c", REPORT, cwd=folder / "site"))


def fake_nvcc(folder, script):
    nvcc = folder / "bin/nvcc"
    nvcc.parent.mkdir()
    nvcc.write_text(f"#!/bin/sh\n{script}\n")
    nvcc.chmod(0o755)
    return str(nvcc)


@pytest.mark.slow
def test_the_sdist_holds_every_native_source(sdist):
    with tarfile.open(sdist) as archive:
        packed = {name.partition("/")[2] for name in archive.getnames()}
    assert {str(path.relative_to(ROOT)) for path in (ROOT / "csrc").rglob("*")} <= packed


@pytest.mark.slow
def test_without_a_compiler_it_installs_and_says_why_it_runs_on_pytorch(sdist, tmp_path):
    report = install_and_report(sdist, tmp_path, CXX="no-such-compiler")
    assert (report["backend"], report["self_check"], report["extension"]) == ("torch", "not run", None)
    assert "no-such-compiler could not be run" in report["reason"]
    assert report["missing"] == {"extension": report["reason"]}
    shipped = {path.name for path in (tmp_path / "site/megadeep/configs").glob("*.yaml")}
    assert shipped == {path.name for path in (ROOT / "configs").glob("*.yaml")}


@pytest.mark.slow
def test_a_failing_nvcc_and_an_old_compiler_cost_only_their_own_kernels(sdist, tmp_path):
    old = tmp_path / "old-c++"
    old.write_text(
        '#!/bin/sh\ncase "$*" in *-mavx512bf16*) echo "error: no bf16"; exit 1; esac\nexec c++ "$@"\n'
    )
    old.chmod(0o755)
    fake_nvcc(tmp_path, """echo 'nvcc fatal: "gcc" is too new' >&2; exit 1""")
    environment = {"CUDA_HOME": str(tmp_path), "MEGADEEP_SKIP_CUDA": "0", "CXXFLAGS": "-O0"}
    report = install_and_report(sdist, tmp_path, CXX=str(old), **environment)
    assert (report["backend"], report["self_check"]) == ("native", "passed")
    if platform.machine() == "x86_64":
        assert "no bf16" in report["missing"]["avx512_bf16"]
        assert report["vector_instructions"] != "avx512_bf16"
    assert Path(report["extension"]).parent == tmp_path / "site"
    assert report["cuda_architectures"] == []
    assert '"gcc" is too new' in report["missing"]["cuda"]
    assert report["missing"]["cuda"] in report["cuda"]


def test_cuda_can_be_skipped(monkeypatch, tmp_path):
    monkeypatch.setenv("MEGADEEP_SKIP_CUDA", "1")
    with pytest.raises(SETUP["BuildFailure"], match="MEGADEEP_SKIP_CUDA"):
        SETUP["compile_cuda"](tmp_path)


def test_without_a_gpu_the_cuda_kernels_refuse_with_a_reason():
    extension = native.extension()
    if extension.CUDA_MISSING or torch.cuda.is_available() or Path("/dev/nvidiactl").exists():
        pytest.skip("needs a build with CUDA on a machine without a GPU")
    with pytest.raises(RuntimeError, match=r"selecting the CUDA device failed: \w+"):
        extension.CudaKernels(0)


def test_a_stale_binary_is_not_used(monkeypatch):
    monkeypatch.setattr(native, "INTERFACE_VERSION", native.INTERFACE_VERSION + 1)
    with pytest.raises(native.KernelsUnavailable, match=r"is stale.*install megadeep again"):
        native.extension.__wrapped__()


@pytest.mark.parametrize(
    ("requested", "known", "targets"),
    [
        ("", "sm_75 sm_80 sm_90 sm_100 sm_120", "sm_80 sm_90 sm_100 compute_100"),
        ("", "sm_80 sm_90", "sm_80 sm_90 compute_90"),
        ("8.6;9.0a 12.0+PTX", "", "sm_86 sm_90a sm_120 compute_120"),
    ],
)
def test_cuda_targets(requested, known, targets, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", requested)
    assert SETUP["cuda_targets"](fake_nvcc(tmp_path, f"echo {known}")) == targets.split()


def test_an_unreadable_architecture_is_named(monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "Ampere")
    with pytest.raises(SETUP["BuildFailure"], match="'Ampere'"):
        SETUP["cuda_targets"]("nvcc")


@pytest.mark.slow
def test_no_cuda_kernel_spills_registers(monkeypatch, tmp_path):
    nvcc = SETUP["find_nvcc"]()
    if nvcc is None:
        pytest.skip("needs nvcc")
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    targets = SETUP["cuda_targets"](nvcc)
    flags = [*SETUP["NVCC_FLAGS"], *SETUP["gencode_flags"](targets), "-Werror=all-warnings", "-Xptxas=-v"]
    sources = [ROOT / source for source in SETUP["CUDA_SOURCES"]]
    log = "".join(SETUP["run"](nvcc, *flags, "-c", source, "-o", tmp_path / "out.o") for source in sources)

    # A stack frame without spills is an array that did not stay in registers, which is as slow.
    usage = re.findall(r"properties for (\S+)\s+(\d+) bytes stack frame, (\d+) bytes spill stores", log)
    kernels_per_target = 5 * 5 * 2 + 1  # dtype pairs x layouts x directions, and the sum of partials
    kernels_per_target += 2 * 2 * (4 * 2 + 2 + 2) + 2  # dtypes x loads x the other kernels, and two sums
    kernels_per_target += 2 * 3 * 2 + 1  # The streams' dtypes x layouts x directions, and their sum
    kernels_per_target += 3 + 3 + 3 * 2 * 2 + 2  # Routing, the moves x dtypes x loads, and the gradients' sum
    kernels_per_target += 4 + 5 + 3 * (4 * 2 + 1) + 2  # FP8: the fused op, layouts x the others, and two more
    assert len(usage) == kernels_per_target * sum(target.startswith("sm_") for target in targets)
    assert [entry for entry in usage if entry[1:] != ("0", "0")] == []
