"""Links in the manual, and references to it from the source, lead somewhere."""

import re
import subprocess

import pytest
from product import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
# The job keys that take a list of maps. docs/keys.md writes a key of such a map as `reward.N.KEY`.
LISTS = ("reward", "workers", "frozen")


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


def schema_keys(message="JobSpec", prefix=""):
    """Yields each job key that has no keys under it, together with its default."""
    schema = (ROOT / "proto/rankherd/v1/job.proto").read_text()
    body = re.search(rf"message {message} {{(.*?)\n  (}}|message )", schema, re.DOTALL)[1]
    for kind, name, options in re.findall(r"(\S+) (\w+) = \d+([^;]*);", body):
        if f"message {kind} {{" in schema:
            yield from schema_keys(kind, prefix + name + (".N." if name in LISTS else "."))
        elif not re.search(f'(continued|json)_in: "{name}"', schema):
            yield prefix + name, next(iter(re.findall(r'default: "(.*?)"', options)), None)


def test_the_key_reference_has_the_schemas_keys_and_defaults_and_no_others():
    page = (ROOT / "docs/keys.md").read_text()
    rows = re.findall(r"^\| `(.*?)` \|(.*?)\|", page, re.MULTILINE)
    like_the_policys = (
        "reference.parallel",
        "critic.parallel",
        "reward.N.parallel",
        "frozen.N.parallel",
    )
    keys = {k: v for k, v in schema_keys() if not k.startswith(like_the_policys)}
    assert sorted(key for key, _ in rows) == sorted([*keys, *LISTS, *like_the_policys])
    for key, default_cell in rows:
        if (default := keys.get(key)) is not None:
            words = [*re.split("[ `,]", default_cell), default_cell.strip(" `")]
            assert default.replace(".0e", "e") in words, key
