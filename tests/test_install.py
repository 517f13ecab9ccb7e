import shutil
import sys
from pathlib import Path

from tests.commands import run
from tests.runs import events

ROOT = Path(__file__).parent.parent


def test_installed_from_a_git_url_it_trains_outside_the_checkout(tmp_path):
    source, site, work = tmp_path / "source", tmp_path / "site", tmp_path / "work"
    for name in ("megadeep", "csrc", "configs"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md"):
        shutil.copy(ROOT / name, source)
    for words in (["init"], ["add", "."], ["-c", "user.name=t", "-c", "user.email=t@t", "commit", "-m", "t"]):
        assert run("git", *words, cwd=source)[0] == 0
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site]
    status, _, err = run(*install, f"git+file://{source}", env={"MEGADEEP_SKIP_CUDA": "1", "CXXFLAGS": "-O1"})
    assert status == 0, err
    modules = [{path.relative_to(root) for path in root.glob("megadeep/**/*.py")} for root in (site, source)]
    assert modules[0] == modules[1]

    work.mkdir()
    command = [site / "bin/megadeep", "train", "tiny", "train.steps=2", "run.device=cpu"]
    status, _, err = run(*command, cwd=work, env={"PYTHONPATH": str(site)})
    assert status == 0, err
    assert events(work / "runs/tiny", "start")[0]["kernels"] == "native"
