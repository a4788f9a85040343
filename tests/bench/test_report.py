import csv
from xml.etree import ElementTree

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
    fast, slow = svg.findall("{*}circle")
    assert float(fast.get("cy")) > float(slow.get("cy"))
    assert "\N{MULTIPLICATION X}" in plot.read_text()


def test_csv_cells_are_never_formulas(tmp_path):
    save(results(), tmp_path)
    rows = list(csv.DictReader((tmp_path / "requests.csv").read_text().splitlines()))
    assert [row["error"] for row in rows] == ["", "", "'" + MARKUP]
