"""What `mkdocs build` does not check: the links from outside docs/, and the files that pages and comments name."""

import re

import pytest
from markdown_it import MarkdownIt

from tests.helpers.support import ROOT

OUTSIDE_THE_SITE = ["README.md", "CHANGELOG.md", "demo_voice/README.md"]
SOURCE_PATH = re.compile(r"(src|tests)/[\w./]*|\w[\w/]*(/|\.(py|cpp|h|js))")
# These look like paths in the source, and are not.
WRITTEN_BY_THE_READER = {"hydra_plugins/", "my_parts.py", "sigma.py"}
WRITTEN_BY_A_RUN = {"builds/", "jit/", "multirun/", "notes/", "outputs/", "weights/"}


def parse(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def links(page):
    """Each link's path and anchor, except those to other sites."""
    children = (child for token in parse(page) for child in token.children or ())
    targets = (child.attrs.get("href") or child.attrs.get("src") for child in children)
    for target in targets:
        if target and "://" not in target:
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    """As GitHub makes them from the headings."""
    tokens = parse(page)
    headings = (tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", OUTSIDE_THE_SITE)
def test_every_link_has_its_target(page):
    broken = [
        f"{path.name}#{anchor}"
        for path, anchor in links(ROOT / page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert not broken


def test_every_source_path_exists():
    """A path starts at the repository's root, or anywhere in the package."""
    files = [f"/{path.relative_to(ROOT)}/" for path in (ROOT / "src").rglob("*.*") if path.suffix != ".pyc"]
    named = {
        child.content
        for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md"))
        for token in parse(page)
        for child in token.children or ()
        if child.type == "code_inline" and SOURCE_PATH.fullmatch(child.content)
    }
    assert "engine/step/loop.py" in named
    missing = [
        path
        for path in sorted(named - WRITTEN_BY_THE_READER - WRITTEN_BY_A_RUN)
        if not (ROOT / path).exists() and not any(f"/{path.rstrip('/')}/" in file for file in files)
    ]
    assert not missing


def test_every_page_that_the_source_names_exists():
    files = [ROOT / "Dockerfile", *(ROOT / "conf").rglob("*.yaml")]
    files += [path for folder in ("src", "examples", "benchmarks") for path in (ROOT / folder).rglob("*.py")]
    named = {page for path in files for page in re.findall(r"docs/[\w-]+\.md", path.read_text())}
    assert "docs/requests.md" in named
    assert {page for page in named if not (ROOT / page).exists()} == set()
