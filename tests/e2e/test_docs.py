"""Links in the manual, and references to it from the source, lead somewhere."""

import re
import subprocess

import pytest
from product import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """As GitHub derives them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(target, origin):
    """`origin` is the file that holds the target."""
    name, _, anchor = target.partition("#")
    path = origin.parent / name if name else origin
    return path.exists() and (not anchor or (path.suffix == ".md" and anchor in anchors(path)))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_and_anchor_resolves(page):
    links = re.findall(r"\]\(([^)\s]+)", re.sub(r"`[^`]*`", "", prose(page)))
    assert [link for link in links if "://" not in link and not resolves(link, page)] == []


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_every_reference_to_the_docs_in_a_tracked_file_resolves():
    reference = r"docs/[[:alnum:]_/-]+\.[[:alnum:]]+(#[[:alnum:]_-]+)?"
    lines = subprocess.check_output(["git", "grep", "-InoE", reference], cwd=ROOT, text=True)
    targets = {line: line.rpartition(":")[2] for line in lines.splitlines()}
    assert [line for line in targets if not resolves(targets[line], ROOT / "README.md")] == []
