import pytest
from typer.testing import CliRunner

from kvtier.cli.bench import app
from kvtier.errors import UserError
from kvtier.tools.bench.gain import conclusions
from kvtier.tools.bench.results import FAILED, Figure, Results, Run, load, save, summarise


def results(times=(1.0, 1.01, 0.99), reused=99.0, failed=0, system="kvtier", **changes):
    figures = [*summarise("time", times), Figure("reused", reused, "%", "higher")]
    figures.append(Figure(FAILED, failed, "", "lower"))
    fields = {"benchmark": "backlog", "paced": True, "settings": {"repeats": 3}} | changes
    return Results(**fields, runs=[Run(system, "backlog", figures)])


@pytest.fixture
def compare(tmp_path):
    def run(old, new):
        for name, each in (("old", old), ("new", new)):
            (tmp_path / name).mkdir()
            save(each, tmp_path / name)
        arguments = ["compare", str(tmp_path / "old"), str(tmp_path / "new/results.json")]
        return CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code

    return run


@pytest.mark.parametrize(
    ("old", "new", "status"),
    [
        (results(), results(times=(1.05, 1.06, 1.04)), 0),
        (results(), results(times=(0.5, 0.5, 0.5), versions={"vllm": "9"}), 0),
        (results(), results(settings={"repeats": 3, "shape": "dense"}), 0),
        (results(times=(0.7, 1.0, 1.3)), results(times=(1.2, 1.3, 1.4)), 0),
        (results(), results(times=(1.2, 1.3, 1.4)), 1),
        (results(), results(times=(1.0, 3.0, 30.0)), 1),
        (results(), results(times=()), 1),
        (results(), results(reused=50), 1),
        (results(failed=100), results(failed=101), 1),
        (results(), results(errors=["kvtier did not finish"]), 1),
    ],
)
def test_only_a_change_for_the_worse_beyond_the_noise_fails(compare, old, new, status):
    assert compare(old, new) == status


@pytest.mark.parametrize(
    ("new", "cause"),
    [
        (results(settings={"repeats": 5}), r"repeats \(3 and 5\)"),
        (results(settings={"repeats": 3, "shape": "gemma3"}), r"shape \(dense and gemma3\)"),
        (results(benchmark="pd"), "benchmark"),
        (results(paced=False), "paced"),
        (results(machine={"cores": "64"}), "cores"),
        (results(system="floor"), "lack kvtier"),
    ],
)
def test_unlike_results_are_refused(compare, new, cause):
    with pytest.raises(UserError, match=cause):
        compare(results(), new)


@pytest.mark.parametrize(
    "content",
    [b"[]", b'{"benchmark": "\xe9"}', "{}".encode("utf-16"), b'{"settings": {"a":' + b"[" * 10**5],
    ids=["list", "latin-1", "utf-16", "depth"],
)
def test_another_kind_of_file_is_refused(tmp_path, content):
    (tmp_path / "results.json").write_bytes(content)
    with pytest.raises(UserError, match="cannot read"):
        CliRunner().invoke(app, ["compare", str(tmp_path), str(tmp_path)], catch_exceptions=False)


def test_results_that_an_editor_has_saved_are_read(tmp_path):
    save(results(), tmp_path)
    file = tmp_path / "results.json"
    file.write_text(file.read_text(), "utf-8-sig", newline="\r\n")
    assert load(file) == results()


def test_conclusions_name_the_peers_best_mode():
    times = {"kvtier": 1, "lmcache-default": 8, "lmcache-eager": 4}
    runs = [Run(system, "case", summarise("time", [time])) for system, time in times.items()]
    assert conclusions(Results("backlog", True, {}, runs=runs)) == [
        "case: LMCache's best is lmcache-eager",
        "case: kvtier's time is 0.125x lmcache-default, 0.25x lmcache-eager",
    ]
