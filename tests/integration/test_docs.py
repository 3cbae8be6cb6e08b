"""Every Python example in the manual runs. A page's blocks share one namespace."""

import inspect
import re

import pytest

from aioloader import AioLoader, Stats
from tests.support import ROOT, run_script

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(<!-- run: elsewhere -->\n+)?```python\n(.*?)```", re.DOTALL)


def blocks(page):
    return BLOCK.findall(page.read_text())


def prose(page):
    return BLOCK.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p)], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    """Blocks that need a cluster or a bucket are compiled here, and covered by other tests."""
    for _, code in blocks(page):
        compile(code, page.name, "exec")
    source = "\n".join(code for elsewhere, code in blocks(page) if not elsewhere)
    assert "Traceback" not in run_script(source, tmp_path)[0]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_reference_names_every_argument_and_statistic():
    reference = (ROOT / "docs" / "api.md").read_text()
    names = [*inspect.signature(AioLoader).parameters, *Stats.__dataclass_fields__]
    assert [name for name in names if f"`{name}`" not in reference] == []
