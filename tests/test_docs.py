import re
from pathlib import Path

import pytest

from megadeep.cli import api_reference
from megadeep.config.reference import reference
from megadeep.plan.exporting import table

ROOT = Path(__file__).parent.parent
PAGES = sorted(ROOT.glob("docs/*.md"))


def test_the_config_reference_is_current():
    assert (ROOT / "docs/configuration.md").read_text().endswith(reference())


def test_the_api_reference_is_current_and_describes_every_name():
    assert not [name for name, found in api_reference.public_objects() if not found.__doc__]
    assert (ROOT / "docs/api.md").read_text() == api_reference.reference()


def test_the_table_of_stock_classes_is_current():
    assert table() in (ROOT / "docs/export.md").read_text()


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", ROOT / "CHANGELOG.md", *PAGES], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)([^)]+)", page.read_text()):
        file, _, anchor = target.partition("#")
        path = page.parent / file if file else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], (
                target
            )


def test_the_readme_lists_every_page():
    assert not [page for page in PAGES if f"(docs/{page.name})" not in (ROOT / "README.md").read_text()]
