"""The manual's links lead somewhere, and the source files that it names exist."""

import re

import pytest
from markdown_it import MarkdownIt

from tests.helpers.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
SOURCE_PATH = re.compile(r"(src|tests)/[\w./]*|\w[\w/]*(/|\.(py|cpp|h|js))")
# These look like paths in the source, and are not.
WRITTEN_BY_THE_READER = {"heads.py", "hydra_plugins/", "mine.py", "my_parts.py", "nudge.py", "sharp.py", "skipping.py"}
WRITTEN_BY_A_RUN = {"builds/", "jit/", "notes/", "outputs/", "weights/"}
IN_OTHER_PROJECTS = {"convert_csm.py", "engine_class.py", "generator.py"}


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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_has_its_target(page):
    broken = [
        f"{path.name}#{anchor}"
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert not broken


def test_every_source_path_exists():
    """A path starts at the repository's root, or anywhere in the package."""
    files = [f"/{path.relative_to(ROOT)}/" for path in (ROOT / "src").rglob("*.*") if path.suffix != ".pyc"]
    named = {
        child.content
        for page in PAGES
        if page.name != "CHANGELOG.md"
        for token in parse(page)
        for child in token.children or ()
        if child.type == "code_inline" and SOURCE_PATH.fullmatch(child.content)
    }
    assert "engine/step/loop.py" in named
    missing = [
        path
        for path in sorted(named - WRITTEN_BY_THE_READER - WRITTEN_BY_A_RUN - IN_OTHER_PROJECTS)
        if not (ROOT / path).exists() and not any(f"/{path.rstrip('/')}/" in file for file in files)
    ]
    assert not missing


def test_the_readme_lists_every_page():
    readme, *manual = PAGES
    assert set(manual) <= {path for path, _ in links(readme)}
