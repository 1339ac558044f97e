"""Links, anchors and paths lead somewhere, and every page can be reached."""

import re

import pytest
from support.manual import PAGES, ROOT, name_of, prose_of

PACKAGE = ROOT / "src" / "nextoken"
FOLDERS = [PACKAGE, *(ROOT / name for name in (".ci", "bench", "docs", "examples", "scripts", "tests"))]
FILES = [path for folder in FOLDERS for path in folder.rglob("*") if "__pycache__" not in path.parts]


def links_of(page):
    """(file, anchor) for each link inside the project."""
    for link in re.findall(r'(?:\]\(|src=")(?!https?:)([^)"]+)', prose_of(page)):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def anchors_of(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=name_of)
def test_links_resolve(page):
    links = links_of(page)
    assert [(to, anchor) for to, anchor in links if not to.exists() or (anchor and anchor not in anchors_of(to))] == []


def test_the_contents_list_every_page():
    contents = ROOT / "docs" / "README.md"
    assert set(PAGES) - {to for to, _ in links_of(contents)} == {contents, ROOT / "README.md"}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_named_paths_exist(page):
    """A page may leave out a path's leading folders."""
    text = page.read_text("utf-8")
    named = re.findall(r"(?<=[` ])(\w[\w/]*\.py|(?:src|tests|bench|\.ci)/[\w/.]*\w|\w[\w/]*(?=/`))\b", text)
    known = [path.as_posix() for path in (*FOLDERS, *FILES)]
    assert [name for name in named if not any(path.endswith(f"/{name}") for path in known)] == []


def test_pages_that_the_code_names_exist():
    sources = [path for path in FILES if path.suffix in {".py", ".js", ".toml"}]
    named = [(path, page) for path in sources for page in re.findall(r"docs/[\w/-]+\.md", path.read_text("utf-8"))]
    assert named
    assert [(name_of(path), page) for path, page in named if not (ROOT / page).exists()] == []
