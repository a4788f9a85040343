import json
import signal
import subprocess
import sys

import pytest

from kvtier.errors import UserError
from kvtier.tools.vllm_command import wired
from tests.support.servers import command, kvtier, until

FLAG = "--kv-transfer-config"
OURS = {
    "kv_connector": "KVTierConnector",
    "kv_connector_module_path": "kvtier.vllm",
    "kv_role": "kv_both",
}
NIXL = {"kv_connector": "NixlConnector", "kv_role": "kv_producer"}
RECOMPUTE = {"kv_load_failure_policy": "recompute"}
FAKE_VLLM = """
import json, select, signal, sys
from kvtier.protocol import client
from kvtier import protocol
from kvtier import settings
signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
status = client.ask(settings.load_settings({}).socket, protocol.Command("status"))
print(json.dumps([sys.argv[1:], status["tiers"]["ram"]["capacity_bytes"]]), flush=True)
# A signal that lands just before a blocking read would not be handled until that returns.
while not select.select([sys.stdin], [], [], 0.05)[0]:
    pass
"""
LOADS_ITS_MODEL = """
import sys
from kvtier.engine.embedded import EmbeddedServer
from kvtier.settings import load_settings
print("autostart:", load_settings({}).autostart, flush=True)
sys.stdin.readline()
print(EmbeddedServer(load_settings({"autostart": True})).kind.name, flush=True)
sys.stdin.read()
"""


def multi(*connectors):
    extra = {"kv_connector_extra_config": {"connectors": list(connectors)}}
    return {"kv_connector": "MultiConnector", "kv_role": "kv_producer"} | extra


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ([], OURS),
        ([FLAG, '{"kv_role": "kv_consumer"}'], OURS | {"kv_role": "kv_consumer"}),
        ([FLAG, json.dumps(NIXL)], multi(NIXL, OURS)),
        ([f"--kv_transfer_config={json.dumps(NIXL)}"], multi(NIXL, OURS)),
        (
            [f"{FLAG}.kv_connector", "NixlConnector", f"{FLAG}.kv_role=kv_producer"],
            multi(NIXL, OURS),
        ),
        ([FLAG, json.dumps(multi(NIXL))], multi(NIXL, OURS)),
        ([FLAG, json.dumps(multi(OURS, NIXL))], multi(OURS, NIXL)),
    ],
)
def test_the_connector_joins_any_that_is_configured(given, expected):
    *rest, config = wired(["vllm", "serve", *given, "org/model-1.5B"])
    assert rest == ["vllm", "serve", "org/model-1.5B", FLAG]
    assert json.loads(config) == expected | RECOMPUTE


@pytest.mark.parametrize("value", ["{kv_role: kv_both}", '{"kv_connector": "MultiConnector"}'])
def test_a_broken_config_is_refused(value):
    with pytest.raises(UserError, match=r"JSON object|list of connectors"):
        wired(["vllm", FLAG, value])


@pytest.mark.parametrize(
    "text",
    [
        "kv-transfer-config:\r\n  kv_connector: NixlConnector\r\n  kv_role: kv_producer\r\n",
        f"port: 8000\nkv_transfer_config: '{json.dumps(NIXL)}'",
    ],
)
def test_a_connector_in_a_yaml_file_is_joined_too(tmp_path, text):
    (path := tmp_path / "vllm.yaml").write_text(text)
    start = ["vllm", "serve", "--config", str(path)]
    assert wired(start) == [*start, FLAG, json.dumps(multi(NIXL, OURS) | RECOMPUTE)]
    assert json.loads(wired([*start, FLAG, "{}"])[-1]) == OURS | RECOMPUTE  # as in vLLM


def test_dotted_keys_in_a_yaml_file_would_replace_our_connector(tmp_path):
    (path := tmp_path / "vllm.yaml").write_text("kv-transfer-config.kv_role: kv_both")
    with pytest.raises(UserError, match="as one mapping"):
        wired(["vllm", "serve", "--config", str(path)])


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 7), (signal.SIGKILL, -9)])
def test_run_passes_on_signals_and_the_exit_code_and_its_server_ends_too(lab, number, code):
    flags = ["--ram", "8MiB", "--socket", lab.socket, "--http-port", 0, "--http-token", "sesame"]
    run = command("run", *flags, "--", sys.executable, "-c", FAKE_VLLM, "--port", "8000")
    with subprocess.Popen(run, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        arguments, pool_bytes = json.loads(process.stdout.readline())
        process.send_signal(number)
        assert process.wait() == code
    assert arguments[:3] == ["--port", "8000", FLAG] and "sesame" not in arguments[3]
    assert pool_bytes == 8 << 20
    until(lambda: not lab.socket.exists())


def test_run_starts_the_server_that_the_connectors_keys_describe(lab):
    keys = {"kv_connector_extra_config": {"ram": "4MiB", "socket": str(lab.socket)}}
    vllm = [sys.executable, "-c", FAKE_VLLM, FLAG, json.dumps(multi(NIXL, OURS | keys))]
    run = command("run", "--ram", "8MiB", "--http-port", 0, "--", *vllm)
    output = subprocess.run(run, input=b"", capture_output=True, check=True).stdout
    assert json.loads(output)[1] == 4 << 20
    until(lambda: not lab.socket.exists())


@pytest.mark.fault(5)
def test_a_launch_that_joined_a_standalone_server_waits_for_it_to_restart(lab):
    server = lab.server("--disk", lab.disk)
    vllm = [sys.executable, "-c", LOADS_ITS_MODEL]
    run = command("run", "--ram", "4MiB", "--socket", lab.socket, "--http-port", 0, "--", *vllm)
    with subprocess.Popen(run, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "autostart: False\n"
        server.kill()
        print(file=process.stdin, flush=True)
        assert process.stdout.readline() == "STANDALONE\n"
        second = kvtier("run", "--socket", lab.socket, "--ram", "4MiB", "--", "true")
        assert second.returncode == 0 and "waiting for `kvtier serve`" in second.stderr
        assert "disk" in server.start().wait().status()["tiers"]
