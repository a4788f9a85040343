import re
from pathlib import Path

import msgspec
import pytest

from kvtier.settings import Settings

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def test_the_settings_page_has_every_setting_with_its_default():
    rows = re.findall(r"^\| `(\w+)` \| (.*?) \|", (ROOT / "docs/settings.md").read_text(), re.M)
    fields = msgspec.structs.fields(Settings)
    assert [name for name, _ in rows] == [field.name for field in fields]
    for (_, default), field in zip(rows, fields, strict=True):
        assert field.default in (None, ()) or default == f"`{str(field.default).lower()}`"


def test_every_row_of_the_fault_table_has_a_test():
    rows = re.findall(r"^\| (\d+) \|", (ROOT / "docs/operations.md").read_text(), re.M)
    tests = "".join(path.read_text() for path in ROOT.glob("tests/*/test_*.py"))
    assert len(rows) == 26 and set(rows) == set(re.findall(r"mark\.fault\((\d+)\)", tests))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_the_files_that_pages_name_exist():
    folders = ("src", "tests", "scripts", "examples")
    files = [str(path) for folder in folders for path in (ROOT / folder).rglob("*.[ps][yh]")]
    for page in PAGES:
        for name in re.findall(r"`([\w/.-]+\.(?:py|sh))`", page.read_text()):
            assert any(file.endswith(f"/{name}") for file in files), (page.name, name)
