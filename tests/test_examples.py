"""The examples and docs/metrics.md name only flags, metrics and labels that exist."""

import json
import re
import shlex
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from kvtier import protocol
from kvtier.cli import app
from kvtier.server.metrics import METRICS
from kvtier.settings.sizes import parse_size
from kvtier.tools.harness.server import scratch_server
from kvtier.tools.harness.stand_in import StandIn, hashes_of

ROOT = Path(__file__).parents[1]
PROMETHEUS_LABELS = {"instance", "job"}


def read(name):
    return (ROOT / name).read_text()


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The labels and their values, for each metric of a server that has seen a request."""
    disk = str(tmp_path_factory.mktemp("disk"))
    with scratch_server(1 << 20, "--disk", disk) as server, StandIn(server.socket) as engine:
        for _ in range(2):
            engine.look_up(hashes_of("prompt", 32))
        engine.client.send(protocol.Started(engine.ticket, {"computed": 1}))
        engine.look_up(hashes_of("prompt", 32))
        samples = server.metrics().samples
    found = {}
    for sample in samples:
        labels = found.setdefault(sample.name, {})
        for label, value in sample.labels.items():
            labels.setdefault(label, set()).add(value)
    return found


def queries():
    for panel in json.loads(read("examples/grafana.json"))["panels"]:
        for target in panel["targets"]:
            yield target["expr"], target["legendFormat"]
    for rule in yaml.safe_load(read("examples/alerts.yaml"))["groups"][0]["rules"]:
        if not rule["expr"].startswith(("up{", "kube_")):  # not kvtier's metrics
            yield rule["expr"], rule["annotations"]["summary"]
    yield re.search(r"```promql(.*?)```", read("docs/metrics.md"), re.S)[1], ""


def test_queries_name_real_metrics_labels_and_values(served):
    assert set(re.findall(r"kvtier_\w+", read("examples/grafana.json"))) <= served.keys()
    for query, caption in queries():
        selectors = re.findall(r"(kvtier_\w+)(?:\{(.*?)\})?", query)
        assert selectors, query
        used = re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query)))
        used += re.findall(r"(\w+) ?\}\}", caption)
        for metric, matchers in selectors:
            assert set(used) - PROMETHEUS_LABELS <= served[metric].keys(), query
            for label, values in re.findall(r'(\w+)=~?"(.*?)"', matchers):
                if label not in PROMETHEUS_LABELS:
                    assert set(values.split("|")) <= served[metric][label], query


def test_the_docs_list_every_metric_with_its_type_and_labels(served):
    rows = re.findall(r"^\| `(kvtier_\w+)` \| (\w+) \|(.*?)\|", read("docs/metrics.md"), re.M)
    assert {name: kind for name, kind, _ in rows} == {
        f"kvtier_{name}" + "_total" * (kind == "counter"): kind
        for name, (kind, _) in METRICS.items()
    }
    for name, kind, labels in rows:
        sample = f"{name}_bucket" if kind == "histogram" else name
        assert set(re.findall(r"\w+", labels)) == served[sample].keys(), name


@pytest.fixture
def settings_of(monkeypatch):
    def parse(command):
        parsed = []
        monkeypatch.setattr("kvtier.server.main.serve", parsed.append)
        result = CliRunner().invoke(app, command[1:], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return parsed[0]

    return parse


def test_the_systemd_unit_is_consistent(settings_of):
    unit = dict(
        re.findall(r"^(\w+)=(.*)", read("examples/kvtier.service").replace("\\\n", ""), re.M)
    )
    settings = settings_of(shlex.split(unit["ExecStart"]))
    assert Path(settings.socket).parent == Path("/run", unit["RuntimeDirectory"])
    assert settings.disk == (f"/var/cache/{unit['CacheDirectory']}",)
    assert parse_size(unit["MemoryMax"] + "iB") > settings.ram + 1e9
