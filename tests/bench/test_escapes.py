"""What a server answers or an engine logs reaches neither the terminal nor the report raw."""

import json

import pytest
from aiohttp import web
from typer.testing import CliRunner

from kvtier.cli.bench import app
from kvtier.printable import printable
from kvtier.tools.bench.results import Results, Run, load, save
from tests.bench.test_commands import SMALL, Server, bench_at
from tests.bench.test_own_engine import QUICK, bench  # noqa: F401

CODES = "\x1b[2J\x1b]0;title\x07\x9b31m\r\u202e"
SHOWN = r"\x1b[2J\x1b]0;title\x07\x9b31m\r\u202e"


def told(outcome, folder):
    """All that the user gets. JSON has escapes of its own, which a reader would undo."""
    files = [path.read_text() for path in folder.glob("*.*") if path.suffix != ".json"]
    text = "\n".join([outcome.output, str(outcome.exception), *files])
    if (folder / "results.json").exists():
        results = load(folder)
        errors = [request.error or "" for run in results.runs for request in run.requests]
        text += "\n".join([*errors, *results.errors, *results.notes, *results.versions.values()])
    assert not set(text) & set("\x1b\x07\x9b\u202e")
    return text


class Rude(Server):
    def __init__(self, good_answers, response):
        super().__init__()
        self.good_answers, self.response = good_answers, response

    async def complete(self, request):
        if len(self.seen) < self.good_answers:
            return await super().complete(request)
        return web.Response(**self.response)


@pytest.mark.parametrize("good_answers", [0, 1])
@pytest.mark.parametrize(
    "response",
    [{"status": 500, "text": f"{CODES}\n"}, {"text": f"data: {json.dumps({'error': CODES})}\n\n"}],
)
def test_a_servers_error(tmp_path, good_answers, response):
    outcome = bench_at(Rude(good_answers, response), f"{SMALL} --time 0.2", tmp_path)
    told(outcome, tmp_path)
    assert SHOWN in str(outcome.exception) and "\n" not in str(outcome.exception)


@pytest.mark.parametrize("connector", ["none", "KVTierConnector"])
def test_an_engines_log_and_version(bench, connector):  # noqa: F811
    outcome = bench.run(QUICK, fails=connector, last_words=CODES, version=CODES)
    assert r"out of cheese\x1b[2J\x1b]0;title\x07" in told(outcome, bench.output)


def test_the_results_that_are_compared(tmp_path):
    runs = [Run("kvtier", "case", [])]
    for name, settings in {"old": {}, "new": {}, "other": {"model": CODES}}.items():
        (tmp_path / name).mkdir()
        save(Results("backlog", False, settings, runs=runs, errors=[CODES]), tmp_path / name)
    for name in ("new", "other"):
        outcome = CliRunner().invoke(app, ["compare", str(tmp_path / "old"), str(tmp_path / name)])
        assert SHOWN in told(outcome, tmp_path)


def test_ordinary_text_stays_and_nothing_is_escaped_twice():
    assert printable("naïve 中\n\tC:\\x") == "naïve 中\n\tC:\\x"
    assert printable(printable(CODES)) == SHOWN
