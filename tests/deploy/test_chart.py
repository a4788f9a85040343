"""What the chart renders, and what it refuses."""

import json
import re

import pytest
import yaml
from typer.testing import CliRunner

from kvtier import __version__
from kvtier.cli import app
from kvtier.errors import UserError
from kvtier.settings import FIELD_TYPES, load_settings
from kvtier.settings.fields import CONNECTOR_ONLY
from kvtier.settings.sizes import parse_size
from kvtier.tools.engine_flags import flag_of, values
from kvtier.tools.launch import plan_launch
from tests.deploy.chart import (
    CHART,
    ENGINE,
    ROOT,
    RefusedError,
    command_of,
    container_of,
    helm,
    pod_of,
    render,
    variables_of,
)

DISKS = {"disks": ["/mnt/a", "/mnt/b"], "diskSize": "6TB"}
CLAIM = {"persistentVolumeClaim": {"claimName": "kv"}}
MONITORED = {"podMonitor": True, "alerts": True}
KINDS = ("vllm", "sglang")


@pytest.fixture
def settings_of(monkeypatch):
    """What `kvtier serve` makes of the server's command and variables."""

    def parse(objects, secrets=None):
        container, parsed = container_of(objects["DaemonSet"]), []
        monkeypatch.setattr("kvtier.server.main.serve", parsed.append)
        words, variables = command_of(container)[1:], variables_of(container, secrets)
        result = CliRunner().invoke(app, words, env=variables, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return parsed[0]

    return parse


def memory_of(objects):
    resources = container_of(objects["DaemonSet"])["resources"]
    assert resources["requests"]["memory"] == resources["limits"]["memory"]
    return parse_size(resources["limits"]["memory"])


def named(items, name):
    (item,) = (each for each in items if each["name"] == name)
    return item


def selects(selector, workload):
    return selector.items() <= workload["spec"]["template"]["metadata"]["labels"].items()


@pytest.mark.parametrize("more", [{}, {"engine": ENGINE, "monitoring": MONITORED}])
def test_the_example_values_pass_lint(more):
    example = ROOT / "deploy/example-values.yaml"
    done = helm("lint", "--strict", CHART, "--values", example, values=more)
    assert "fail" not in done.stderr  # lint only logs what the templates refuse


def test_the_chart_has_the_version_of_kvtier():
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == __version__


@pytest.mark.parametrize(
    "size", ["50GB", "50Gi", "50 GiB", " 50 gb ", "50G", "0.5TiB", ".1t", "007.GB", 50_000_000_000]
)
def test_a_size_means_what_it_does_to_kvtier(size, settings_of):
    objects, ram = render(server={"ram": size}), parse_size(str(size))
    assert settings_of(objects).ram == ram
    assert ram * 1.007 + 100e6 < memory_of(objects) < ram * 1.01 + 1e9


@pytest.mark.parametrize(
    ("size", "advice"),
    [
        ("", "is not set"),
        (50, "like 50GB"),
        ("1,5GB", "without a comma"),
        ("50Gb", "write 50GB"),
        ("-5GB", "not a size"),
        ("5e10", "not a size"),
        ("1kB", "too small"),
        ("9000PB", "too large"),
    ],
)
def test_a_size_that_kvtier_refuses_is_refused(size, advice):
    with pytest.raises(UserError):
        load_settings({"ram": size}, {})
    with pytest.raises(RefusedError, match=rf"server\.ram .*{advice}"):
        render(server={"ram": size})


@pytest.mark.parametrize(
    "given",
    [
        {"server": {"ram": "50%"}},
        {"server": DISKS | {"diskSize": "50 %"}},
        {"remote": {"url": "mooncake://master:50051", "lend": "10%"}},
    ],
)
def test_a_share_is_refused_as_the_pods_memory_could_not_be_told(given):
    with pytest.raises(RefusedError, match="the chart takes no share"):
        render(**given)


def test_memory_counts_lent_ram_and_the_index(settings_of):
    alone = memory_of(render())
    assert memory_of(render(server=DISKS)) - alone == pytest.approx(3e9, abs=2**20)
    objects = render(remote={"url": "mooncake://master:50051?protocol=rdma", "lend": "200 GB"})
    assert memory_of(objects) - alone == pytest.approx(201.4e9 + 300e6, abs=2**20)
    settings = settings_of(objects)
    assert settings.remote == "mooncake://master:50051?protocol=rdma"
    assert (settings.ram, settings.remote_lend) == (50 * 10**9, 200 * 10**9)


def test_the_docs_give_the_memory_of_the_example():
    example = yaml.safe_load((ROOT / "deploy/example-values.yaml").read_text())
    memory = memory_of(render(**example))
    assert f"{memory / 1e9:.0f} GB" in (ROOT / "docs/kubernetes.md").read_text()


def test_a_shared_volume_is_mounted_by_the_server_alone(settings_of):
    objects = render(remote={"volume": CLAIM, "folder": "a/b", "size": "20TB"}, engine=ENGINE)
    settings, server = settings_of(objects), objects["DaemonSet"]
    mount = named(container_of(server)["volumeMounts"], "shared")["mountPath"]
    assert (settings.remote, settings.remote_size) == (f"file://{mount}/a/b", 20 * 10**12)
    assert named(pod_of(server)["volumes"], "shared") == CLAIM | {"name": "shared"}
    assert objects["Deployment"] == render(engine=ENGINE)["Deployment"]


def test_secrets_reach_the_server_as_variables(settings_of):
    objects = render(
        server={"httpTokenSecret": {"name": "admin"}},
        remote={"urlSecret": {"name": "store", "key": "url"}},
    )
    secrets = {"admin": {"token": "word"}, "store": {"url": "valkey://:password@host"}}
    settings = settings_of(objects, secrets)
    assert (settings.http_token, settings.remote) == ("word", "valkey://:password@host")


def test_every_setting_of_a_server_can_be_given(settings_of):
    given = {"disk_placement": "prefix", "disk_write_budget": "2 TB", "disk_bandwidth": 10**9}
    given |= {"disk_direct": False, "write_back": False, "max_age": "24h", "remote_ttl": 10**6}
    given |= {"ram_quota": ["1GB", "unsalted=2GB"], "disk_quota": "1TB", "retain_quota": ["1GB"]}
    given |= {"chunk_size": 512, "eviction_policy": "lru", "record": "/tmp/trace"}
    given |= {"instance_id": "east", "timeout": 0.5}
    settings = settings_of(render(server=DISKS | {"settings": given}))
    expected = load_settings(given | {"disk": "/disk"}, {})
    assert [getattr(settings, name) for name in given] == [getattr(expected, n) for n in given]
    own_values = {"ram", "disk", "disk_size", "socket", "group", "http_host", "http_port"}
    own_values |= {"http_token", "remote", "remote_size", "remote_lend"}
    missing = FIELD_TYPES.keys() - {*given, *own_values, *CONNECTOR_ONLY}
    assert not missing, "add these to values.schema.json, and above"


def test_text_stays_text(settings_of):
    text = "a: \"b\" 'c' #d, $(KVTIER_SOCKET) $$ {{ e }} \\ é\n---\nkind: Secret\n"
    extra = {"env": [{"name": "A", "value": text}], "podAnnotations": {"note": text}}
    disk = "/mnt/yes: [no] #$(KVTIER_SOCKET)"
    server = extra | {"disks": [disk], "diskSize": "1TB", "settings": {"instance_id": text}}
    engine = ENGINE | extra | {"model": text, "args": ["--max-model-len", 1_000_000, "no"]}
    objects = render("123", server | {"image": "true"}, engine=engine)
    assert objects.keys() == {"DaemonSet", "Deployment", "Service"}
    settings = settings_of(objects)
    assert (settings.instance_id, settings.disk) == (text, (f"/host{disk}",))
    assert named(pod_of(objects["DaemonSet"])["volumes"], "disk-0")["hostPath"]["path"] == disk
    assert container_of(objects["DaemonSet"])["image"] == "true"
    words = command_of(container_of(objects["Deployment"]))
    assert (words[2], words[-3:]) == (text, ["--max-model-len", "1000000", "no"])
    for workload in (objects["DaemonSet"], objects["Deployment"]):
        metadata = workload["spec"]["template"]["metadata"]
        assert variables_of(container_of(workload))["A"] == metadata["annotations"]["note"] == text
        assert metadata["labels"]["app.kubernetes.io/instance"] == "123"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"ram": "50GB"}, "'ram' not allowed"),
        ({"server": {"disk_size": "1TB"}}, "'disk_size' not allowed"),
        ({"server": {"settings": {"ram": "1TB"}}}, "'ram' not allowed"),
        ({"server": {"devices": {"memory": "1Gi"}}}, "/server/devices|'memory'"),
        ({"server": {"image": ""}}, "deploy/Dockerfile"),
        ({"server": {"nodeSelector": {}}}, "every node"),
        ({"server": {"disks": ["/mnt/a"]}}, "go together"),
        ({"server": DISKS | {"disks": ["mnt/a"]}}, "full path"),
        ({"server": DISKS | {"disks": ["/mnt/a", "/mnt/a/"]}}, "twice"),
        ({"server": {"settings": {"disk_quota": "1TB"}}}, "needs a disk"),
        ({"server": {"env": [{"name": "KVTIER_REMOTE_LEND", "value": "1TB"}]}}, "could not count"),
        ({"socketFolder": "/var/run"}, "kvtier's own"),
        ({"remote": {"url": "valkey://:hunter2@host"}}, "remote.urlSecret"),
        ({"remote": {"url": "file:///mnt/kv"}}, "set remote.volume"),
        ({"remote": {"url": "s3://bucket", "urlSecret": {"name": "a"}}}, "only one"),
        ({"remote": {"url": "s3://bucket", "lend": "1GB"}}, "for Mooncake"),
        ({"remote": {"volume": CLAIM}}, "remote.size is not set"),
        ({"remote": {"size": "1TB"}}, "go together"),
        ({"remote": {"volume": CLAIM, "size": "1TB", "folder": "../a"}}, "/remote/folder"),
        ({"remote": {"folder": "a"}}, "set remote.volume"),
        ({"monitoring": {"alerts": True, "withoutAlerts": ["NoEngine"]}}, "KVTierNoEngine"),
        ({"engine": {"enabled": True}}, "engine.model"),
        ({"engine": ENGINE | {"args": ["--kv_transfer_config.kv_role=x"]}}, "the chart sets"),
    ],
)
def test_bad_values_are_refused_with_the_fix(given, message):
    with pytest.raises(RefusedError, match=message) as refusal:
        render(**given)
    assert "hunter2" not in str(refusal.value)


def test_a_rollout_of_engines_leaves_the_servers_and_their_disks_alone():
    server = render(server=DISKS)["DaemonSet"]
    assert render(server=DISKS, engine=ENGINE, monitoring=MONITORED)["DaemonSet"] == server
    for number, path in enumerate(DISKS["disks"]):
        disk = named(pod_of(server)["volumes"], f"disk-{number}")
        assert disk["hostPath"] == {"path": path, "type": "Directory"}
    assert server["spec"]["updateStrategy"]["rollingUpdate"]["maxSurge"] == 0


def engines(kind):
    """The chart's and the example's."""
    examples = yaml.safe_load_all((ROOT / "examples/kubernetes.yaml").read_text())
    (example,) = (each for each in examples if container_of(each)["name"] == kind)
    objects = render(engine=ENGINE | {"kind": kind})
    return objects["DaemonSet"], [objects["Deployment"], example]


@pytest.mark.parametrize("kind", KINDS)
def test_an_engines_pod_needs_nothing_of_the_server(kind):
    server, deployments = engines(kind)
    socket_volume = named(pod_of(server)["volumes"], "kvtier")
    assert socket_volume["hostPath"]["type"] == "DirectoryOrCreate"
    for deployment in deployments:
        pod, container = pod_of(deployment), container_of(deployment)
        assert not pod.keys() & {"initContainers", "readinessGates", "affinity"}
        assert [each for each in pod["volumes"] if "emptyDir" not in each] == [socket_volume]
        probes = [probe for name, probe in container.items() if name.endswith("Probe")]
        path = {"vllm": "/health", "sglang": "/ready"}[kind]
        assert [probe["httpGet"] for probe in probes] == [{"path": path, "port": "http"}]
        assert container["ports"] == [{"name": "http", "containerPort": 8000}]
        assert pod["enableServiceLinks"] is pod_of(server)["enableServiceLinks"] is False


@pytest.mark.parametrize("kind", KINDS)
def test_an_engine_has_the_flags_of_kvtier_run_but_starts_no_server(kind, settings_of):
    server, deployments = engines(kind)
    served = settings_of({"DaemonSet": server})
    *expected, expected_config = plan_launch({}, [kind, "serve", "MODEL"]).arguments
    expected_config = json.loads(expected_config)
    expected_config.pop("kv_load_failure_policy", None)  # the connector sets it too
    for deployment in deployments:
        container = container_of(deployment)
        words = command_of(container)
        for flag in filter(flag_of, expected[:-1]):
            assert values(words, flag) == values(expected, flag)
        config = json.loads(values(words, expected[-1])[0])
        keys = config.pop("kv_connector_extra_config" if kind == "vllm" else "linker_extra_config")
        assert config == expected_config
        joined = load_settings(keys, {"KVTIER_AUTOSTART": "true"})
        assert (joined.socket, joined.autostart) == (served.socket, False)
        mount = named(container["volumeMounts"], "kvtier")
        assert mount["readOnly"] and served.socket == f"{mount['mountPath']}/kvtier.sock"
        assert pod_of(deployment)["securityContext"]["supplementalGroups"] == [int(served.group)]


@pytest.mark.parametrize("release", ["kvtier", "a." + "b" * 51])
def test_the_alerts_are_the_examples_and_match_what_is_scraped(release):
    monitoring = MONITORED | {"labels": {"release": "prometheus"}}
    objects = render(release, engine=ENGINE, monitoring=monitoring)
    alerts = (ROOT / "examples/alerts.yaml").read_text()
    assert objects["PrometheusRule"]["spec"] == yaml.safe_load(alerts)
    server, engine, monitor = objects["DaemonSet"], objects["Deployment"], objects["PodMonitor"]
    for selector, wanted, other in (
        (monitor["spec"]["selector"]["matchLabels"], server, engine),
        (objects["Service"]["spec"]["selector"], engine, server),
    ):
        assert selects(selector, wanted) and not selects(selector, other)
    job = server["spec"]["template"]["metadata"]["labels"][monitor["spec"]["jobLabel"]]
    assert set(re.findall(r'job="(.*?)"', alerts)) == {job}
    assert re.fullmatch(re.search(r'daemonset=~"(.*?)"', alerts)[1], server["metadata"]["name"])
    assert named(container_of(server)["ports"], monitor["spec"]["podMetricsEndpoints"][0]["port"])
    for each in (monitor, objects["PrometheusRule"]):
        assert each["metadata"]["labels"]["release"] == "prometheus"
    assert re.fullmatch(r"[a-z][a-z0-9-]{,62}", objects["Service"]["metadata"]["name"])


def test_an_alert_can_be_left_out():
    def names(without):
        rule = render(monitoring={"alerts": True, "withoutAlerts": without})["PrometheusRule"]
        return {each["alert"] for each in rule["spec"]["groups"][0]["rules"]}

    assert names([]) - names(["KVTierNoEngine"]) == {"KVTierNoEngine"}
