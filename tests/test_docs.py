import re

import pytest

from neurocl.registry import TASKS
from tests.launching import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("task", TASKS.names())
def test_every_key_is_documented(task):
    text = "".join(page.read_text() for page in PAGES)
    # The table of transforms names their parameters without the prefix.
    names = [key.split(".")[2] if key.count(".") == 2 else key for key in TASKS.find(task).Settings.keys()]  # noqa: SIM118
    assert [name for name in names if f"`{name}" not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
