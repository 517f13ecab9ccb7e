import re
from pathlib import Path

import pytest

from megadeep.config.reference import reference

ROOT = Path(__file__).parent.parent
PAGES = sorted(ROOT.glob("docs/*.md"))


def test_the_config_reference_is_current():
    assert (ROOT / "docs/configuration.md").read_text().endswith(reference())


@pytest.mark.parametrize("page", [ROOT / "README.md", *PAGES], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert not [target for target in targets if not (page.parent / target).exists()]


def test_the_readme_lists_every_page():
    assert not [page for page in PAGES if f"(docs/{page.name})" not in (ROOT / "README.md").read_text()]
