"""The trainer reads top to bottom."""

import ast
import graphlib
from pathlib import Path

import megadeep
import megadeep.train

ROOT = Path(megadeep.train.__file__).parent


def name_of(file):
    return ".".join(("megadeep", *file.relative_to(ROOT.parent).with_suffix("").parts)).removesuffix(
        ".__init__"
    )


def nodes(file, kind):
    return [node for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, kind)]


def test_its_modules_import_in_no_circle_not_even_for_types():
    files = {name_of(file): file for file in ROOT.rglob("*.py")}
    imports = {
        name: {
            each
            for node in nodes(file, ast.ImportFrom)
            for each in (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))
            if each in files
        }
        for name, file in files.items()
    }
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("megadeep.train.view") < order.index("megadeep.train.trainer")


def test_our_callbacks_use_only_what_the_manual_gives_to_users():
    used = {
        node.attr
        for file in ROOT.glob("callbacks/*.py")
        for node in nodes(file, ast.Attribute)
        if isinstance(node.value, ast.Name) and node.value.id == "trainer"
    }
    public, page = (
        {name for name in dir(megadeep.TrainerView) if name[0] != "_"},
        ROOT.parents[1] / "docs/python.md",
    )
    assert used and used <= public
    assert not [
        name for name in public if f"`{name}`" not in page.read_text() and f"`{name}(" not in page.read_text()
    ]
