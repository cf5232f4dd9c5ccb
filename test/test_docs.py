"""The SQL examples in the users' and contributors' pages work, and give the results shown."""

import re

import pytest

from doc_examples import Page
from harness import ROOT

PATTERNS = ["README.md", "docs/**/*.md", "contributing/*.md"]
PATHS = [path for pattern in PATTERNS for path in sorted(ROOT.glob(pattern))]
NAMES = [str(path.relative_to(ROOT)) for path in PATHS if Page(path.read_text()).has_examples]


@pytest.mark.parametrize("name", NAMES)
def test_page(name, new_database, need_extension):
    page = Page((ROOT / name).read_text())
    need_extension(*page.requires)
    if problems := page.check(new_database(extension=not page.creates_extension)):
        pytest.fail("\n".join(f"{name}, {problem}" for problem in problems), pytrace=False)


def test_wrong_results_are_caught(db):
    page = Page("""
        ```sql
        SELECT 1;  -- => 2
        SELECT 1;  -- => ERROR: division by zero
        SELECT 1 / 0;  -- => ERROR: something else
        SELECT 1 WHERE false;  -- => 1
        SELECT 1 AS n;
        ```
        ```text
         n
        ---
         2
        ```
    """)
    assert [problem.split()[1] for problem in page.check(db)] == ["3", "4", "5", "6", "7"]


def test_an_unexpected_error_is_caught(db):
    page = Page("```sql\nSELECT 1;\nSELECT 1 / 0;\n```")
    assert page.check(db) == ["line 3: ERROR:  division by zero\n"]


def anchors(path):
    prose = re.sub(r"(?ms)^```.*?^```", "", path.read_text())
    headings = re.findall(r"(?m)^#+ (.*)", prose)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    broken = []
    others = ["CHANGELOG.md", "CONTRIBUTING.md", "src/README.md", "bench/figures.md"]
    for page in [*PATHS, *(ROOT / name for name in others)]:
        for link, anchor in re.findall(r"]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / link if link else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}#{anchor}")
    assert broken == []
