import csv
import re
import sys
from xml.etree import ElementTree

import pytest

from kvtier.tools.bench import report
from kvtier.tools.bench.results import Request, Results, Run, save, summarise

MARKUP = "=<script>alert(1)</script>"


def results():
    requests = [Request(0, ttft=0.2), Request(1, ttft=3), Request(2, error=MARKUP)]
    run = Run("kvtier", MARKUP, summarise("time", [0.2, 3]), requests, {"ram": 3, MARKUP: 1})
    return Results("backlog", True, {"model": MARKUP}, runs=[run], errors=[MARKUP])


def test_the_report_shows_every_request_and_keeps_text_as_text(tmp_path):
    report.write(results(), tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page
    assert "1 failed with =&lt;script" in page
    assert "75.0%" in page
    assert page.count("<svg") == 3

    [plot] = tmp_path.glob("*.svg")
    svg = ElementTree.parse(plot)
    assert "paced" in svg.findtext("{*}title")
    assert any(MARKUP in text.text for text in svg.findall(".//{*}text"))
    fast, slow, failed = (mark for mark in svg.findall(".//{*}g[@clip-path]/{*}use"))
    assert float(fast.get("y")) > float(slow.get("y")) > float(failed.get("y"))
    assert all(link.startswith("#") for link in re.findall(r'(?:href="|src="|url\()(.)', page))


@pytest.mark.filterwarnings("error")
def test_odd_text_and_a_run_without_answers_are_drawn(tmp_path):
    run = Run("kvtier", "$x^$ \x1b \N{CJK UNIFIED IDEOGRAPH-4E2D}", [], [Request(0, error="no")])
    report.write(Results("backlog", False, {}, runs=[run]), tmp_path)
    [plot] = tmp_path.glob("*.svg")
    assert any("$x^$" in text.text for text in ElementTree.parse(plot).findall(".//{*}text"))


def test_without_matplotlib_the_report_says_how_to_get_charts(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    report.write(results(), tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert "pip install matplotlib" in page and "1 failed with" in page and "<svg" not in page


def test_csv_cells_are_never_formulas(tmp_path):
    save(results(), tmp_path)
    rows = list(csv.DictReader((tmp_path / "requests.csv").read_text().splitlines()))
    assert [row["error"] for row in rows] == ["", "", "'" + MARKUP]
