"""What can be checked of the manual without running it."""

import re
import subprocess
from itertools import takewhile
from pathlib import Path

import pytest
import typer
import yaml

from kvtier.cli import app
from kvtier.core.index.listener import Reason
from tests.guides.pages import DOCS, GUIDES, NOT_RUN_HERE, SUBSTITUTIONS, blocks_of, has_line_like

# The migration page has other programs' flags, and a test of its own.
PAGES = [DOCS.parent / "README.md", *sorted(set(DOCS.rglob("*.md")) - {DOCS / "migration.md"})]
TROUBLESHOOTING = (DOCS / "guides/troubleshooting.md").read_text()


def test_every_guide_is_followed_and_listed():
    tests = Path(__file__).with_name("test_guides.py").read_text()
    assert set(re.findall(r'following\("(.*?)"\)', tests)) == {page.name for page in GUIDES}
    assert all(f"(docs/guides/{page.name})" in PAGES[0].read_text() for page in GUIDES)


def test_no_exemption_or_substitution_is_left_over():
    blocks = [(page.name, block) for page in GUIDES for block in blocks_of(page)]
    assert NOT_RUN_HERE.keys() <= {(name, block.heading) for name, block in blocks}
    for pattern in SUBSTITUTIONS:
        assert any(re.search(pattern, block.script) for _, block in blocks), pattern


def test_the_guides_blocks_are_valid_shell():
    script = "".join(block.script for page in GUIDES for block in blocks_of(page))
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)


def test_every_command_has_the_flags_that_a_page_gives_it():
    root = typer.main.get_command(app)
    scripts = [block.script.replace("\\\n", "") for page in PAGES for block in blocks_of(page)]
    lines = re.findall(r"(?:^|\| |-- |/bin/)kvtier (.*?)(?: -- .*)?$", "".join(scripts), re.M)
    assert len(lines) > 40
    for line in lines:
        command, words = root, line.partition(" #")[0].split()
        for name in takewhile(lambda word: not word.startswith("-"), words):
            if hasattr(command, "get_command"):
                command = command.get_command(typer.Context(command), name)
                assert command, line
        known = {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
        assert {word for word in words if word.startswith("--")} <= known, line


def test_every_alert_has_its_steps():
    rules = yaml.safe_load((DOCS.parent / "examples/alerts.yaml").read_text())["groups"][0]["rules"]
    with_steps = re.findall(r"^### (KVTier\w+)\n\n1\. ", TROUBLESHOOTING, re.M)
    assert with_steps == [rule["alert"] for rule in rules]


def test_every_reason_for_a_miss_has_its_row():
    table = TROUBLESHOOTING.partition("| reason |")[2].partition("\n\n")[0]
    assert set(re.findall(r"^\| (\w[^|]*) \|", table, re.M)) == set(Reason)


@pytest.mark.parametrize(
    ("shown", "is_there"),
    [("ram  9 GB / 1,000", True), ("ram ... 3", True), ("disk 9 GB / 1", False), ("ram 9", False)],
)
def test_shown_output_may_differ_only_in_its_figures(shown, is_there):
    assert has_line_like("tier\nram 1.5 MB /    20\n", shown) == is_there
