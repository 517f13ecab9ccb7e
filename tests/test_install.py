"""What an install brings, what it leaves alone, and what training does not load."""

import os
import re
import runpy
import sys
import tomllib
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.commands import run
from tests.runs import events

ROOT = Path(__file__).parent.parent
BUNDLE = runpy.run_path(str(ROOT / "launch/bundle.py"))
TRAIN = ["train", "tiny", "train.steps=2", "model.layers=2", "data.valid_samples=4", "run.device=cpu"]
OFFLINE = {"PIP_CONFIG_FILE": os.devnull, "PIP_FIND_LINKS": "", "PYTHONPATH": ""}


def succeeds(*command, **options):
    status, out, err = run(*command, **options)
    assert status == 0, out + err
    return out


def with_requirements(name):
    """The installed package, and all that it needs."""
    package = metadata.distribution(name)
    needs = [Requirement(text) for text in package.requires or ()]
    names = [need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
    return [package, *(found for name in names for found in with_requirements(name))]


def environment_with_only_torch(folder):
    """It links to this environment's torch, and returns its site-packages."""
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/python*/site-packages")
    tops = {file.parts[0]: package for package in with_requirements("torch") for file in package.files}
    for top in tops.keys() - {"..", "__pycache__"}:
        (site / top).symlink_to(tops[top].locate_file(top))
    return site


@pytest.mark.slow
def test_from_the_bundle_an_environment_with_only_torch_trains(tmp_path):
    bundle, site = tmp_path / "the bundle", environment_with_only_torch(tmp_path / "host")
    python, pip = tmp_path / "host/bin/python", [sys.executable, "-m", "pip"]
    pip += ["--python", python]
    # Given as the host's, so that nothing that is linked is replaced.
    (tmp_path / "freeze").write_text(succeeds(*pip, "list", "--format=freeze", env=OFFLINE))
    succeeds(ROOT / "launch/bundle.sh", bundle, "--lean", "--have", tmp_path / "freeze")
    names = {wheel.name.partition("-")[0].lower() for wheel in bundle.glob("*.whl")}
    assert names >= {"deepspeed", "pytest", "pybind11", "setuptools", "numpy"}
    assert not names & {"torch", "plotly", "pyarrow", "typing_extensions"}

    install = [*pip, "install", "--no-index", "--no-compile", "--find-links", bundle]
    succeeds(*install, "-r", bundle / "requirements.txt", env=OFFLINE)
    succeeds(*install, "--no-deps", "megadeep", env=OFFLINE | {"MEGADEEP_SKIP_CUDA": "1", "CXXFLAGS": "-O0"})
    modules = [{path.relative_to(root) for path in root.glob("megadeep/**/*.py")} for root in (site, ROOT)]
    assert modules[0] >= modules[1]

    succeeds(python.with_name("megadeep"), *TRAIN, cwd=tmp_path, env=OFFLINE)
    assert events(tmp_path / "runs/tiny", "start")[0]["kernels"] == "native"
    scripts = Path(succeeds(python, "-m", "megadeep.launch", cwd=tmp_path, env=OFFLINE).strip())
    assert scripts.is_relative_to(site)
    assert all(os.access(scripts / name, os.X_OK) for name in ("slurm.sh", "hostfile.sh"))


@pytest.mark.slow
def test_training_loads_nothing_for_plots_parquet_or_the_hub(tmp_path):
    status, _, err = run(sys.executable, "-v", "-m", "megadeep", *TRAIN, cwd=tmp_path)
    logs = "".join(log.read_text() for log in tmp_path.glob("runs/tiny/logs/*.log"))
    loaded = set(re.findall(r"^import '(\w+)", err + logs, re.M))
    assert (status, "deepspeed" in loaded) == (0, True), err[-2000:]
    assert not loaded & {name.replace("-", "_") for name in BUNDLE["NOT_FOR_TRAINING"]}


@pytest.mark.parametrize(
    ("name", "version"),
    [
        ("torch", "2.8.0a0+5228986c39.nv25.6"),
        ("torch", "2.6.0"),  # refused when megadeep starts, and left in place
        ("numpy", "1.26.4"),
        ("tokenizers", "0.21.4"),
    ],
)
def test_what_a_container_has_satisfies_the_install(name, version):
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (need,) = [need for need in map(Requirement, needs) if need.name == name]
    assert need.specifier.contains(version, prereleases=True)


def test_a_hosts_packages_are_read_from_pip_freeze_or_pip_list():
    text = """Package  Version
-------- -------
rich     14.0.0
ruamel.yaml==0.18.6
torch==2.8.0a0+nv25.6
numpy @ file:///build/numpy_17/dist/numpy-2.4.6-cp311-cp311-linux_x86_64.whl#sha256=9f
sympy @ file:///build/sympy-1771/work
# Editable install (a==1)
-e /somewhere
"""
    found = {"rich": "14.0.0", "ruamel.yaml": "0.18.6", "torch": "2.8.0a0+nv25.6", "numpy": "2.4.6"}
    assert dict(BUNDLE["INSTALLED"].findall(text)) == found


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["."], "new or empty folder"),
        (["out", "--python", "3.9"], "3.11 or newer"),
        (["out", "--have", "absent"], "cannot read absent"),
        (["out", "--have", "notes"], "has no line such as"),
    ],
)
def test_the_bundle_refuses_before_it_fetches(tmp_path, words, message):
    (tmp_path / "notes").write_text("numpy\n")
    status, _, err = run(ROOT / "launch/bundle.sh", *words, cwd=tmp_path, env={"PYTHON": sys.executable})
    assert (status, message in err, os.listdir(tmp_path)) == (2, True, ["notes"])


def test_a_bundle_for_another_python_follows_its_conditional_requirements(tmp_path):
    python = BUNDLE["pretend_host"](tmp_path, {"ruamel.yaml": "0.18.6"}, "3.14", "aarch64")
    code = f"""import sys, importlib.metadata as installed
print(installed.version("ruamel.yaml"))
sys.path.append({str(metadata.distribution("packaging").locate_file(""))!r})
from packaging.markers import Marker
print(Marker("python_version == '3.14' and platform_machine == 'aarch64'").evaluate())"""
    assert succeeds(python, "-c", code).split() == ["0.18.6", "True"]
