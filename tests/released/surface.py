"""Describes what users can depend on, one fact a line, by asking whichever kvtier is imported."""

import functools
import json
import logging
import os
import pkgutil
import tempfile
import tomllib
from contextlib import ExitStack, suppress
from pathlib import Path
from unittest import mock

import msgspec
import prometheus_client
import typer
from prometheus_client.parser import text_string_to_metric_families

from kvtier.cli import app
from kvtier.errors import UserError
from kvtier.settings import load_settings
from tests.support.servers import flush, kvtier, request, until
from tests.support.stores import Valkey

ROOT = Path(__file__).parents[2]

# Each is tried in every way that a setting can be given. Some settings need `disk`.
_SETTINGS = [
    {"ram": "2GB"},
    {"disk": "/a"},
    {"disk": "/a", "disk_size": "3GiB"},
    {"disk": "/a", "disk_write_budget": "1TB"},
    {"disk": "/a", "disk_bandwidth": "500MB"},
    {"disk_direct": "false"},
    *({"remote": f"{scheme}://host"} for scheme in ("valkey", "valkeys", "redis", "rediss", "s3")),
    {"remote_ttl": "60"},
    {"socket": "/a.sock"},
    {"group": "users"},
    {"http_host": "::1"},
    {"http_port": "7000"},
    {"http_token": "sesame"},
    {"chunk_size": "128"},
    *({"eviction_policy": policy} for policy in ("reuse", "lru")),
    {"record": "/trace"},
    {"instance_id": "a"},
    {"timeout": "1.5"},
    {"autostart": "true"},
    {"start_timeout": "60"},
    {"weights_id": "a"},
    *({"copy_path": path} for path in ("auto", "batch", "kernel", "plain")),
]
_OTHER_VARIABLES = [
    {"KVTIER_DISK": r"/a:/b\:c"},
    {"DYN_KVBM_CPU_CACHE_GB": "2"},
    {"DYN_KVBM_DISK_CACHE_GB": "3"},
    {"DYN_KVBM_DISK_CACHE_GB": "3", "DYN_KVBM_DISK_CACHE_DIR": "/a"},
    {"DYN_KVBM_DISK_DISABLE_O_DIRECT": "1"},
    {"DYN_KVBM_LEADER_WORKER_INIT_TIMEOUT_SECS": "60"},
    {"DYN_KVBM_METRICS_PORT": "7000"},
]
_OTHER_KEYS = [
    {"port": "6555"},
    {"host": "localhost"},
    {"l1_size_gb": "2"},
    {"eviction_policy": "LRU"},
    {"lmcache.mp.port": "6555"},
    {"lmcache.mp.host": "tcp://localhost"},
]
_ROUTES = [
    "GET /health",
    "GET /metrics",
    "GET /status",
    "GET /requests/{id}",
    "GET /requests/unknown",
    *(f"POST /clear?tier={tier}" for tier in ("ram", "disk", "remote", "all", "unknown")),
    "POST /clear",
]


def commands():
    yield from _command("kvtier", typer.main.get_command(app))
    if kvtier("--version").returncode == 0:
        yield "command python -m kvtier"
    for name, target in _project()["scripts"].items():
        if callable(pkgutil.resolve_name(target)):
            yield f"command {name} is installed"


def _command(name, command):
    yield f"command {name}, required parameters: {sum(p.required for p in command.params)}"
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    for number in range(len(arguments)):
        yield f"command {name} ARGUMENT-{number + 1}"
    for option in command.params:
        if option not in arguments:
            for flag in option.opts + option.secondary_opts:
                yield f"command {name} {flag}" + ("" if option.is_flag else " VALUE")
                if option.multiple:
                    yield f"command {name} {flag} VALUE {flag} VALUE"
    for word, child in getattr(command, "commands", {}).items():
        yield from _command(f"{name} {word}", child)


def settings(folder):
    for name, default in msgspec.structs.asdict(load_settings({}, {})).items():
        yield f"setting {name}, default {_show(default)}"
    file = folder / "settings.toml"
    for given in _SETTINGS:
        variables = {f"KVTIER_{name.upper()}": value for name, value in given.items()}
        file.write_text("".join(f'{name} = "{value}"\n' for name, value in given.items()))
        yield from _effect(f"key {_pairs(given)}", given, {})
        yield from _effect(f"variable {_pairs(variables)}", {}, variables)
        yield from _effect(f"file {_pairs(given)}", {"config": str(file)}, {})
    file.write_text('ram = "2GB"')
    yield from _effect("variable KVTIER_CONFIG", {}, {"KVTIER_CONFIG": str(file)})
    for variables in _OTHER_VARIABLES:
        yield from _effect(f"variable {_pairs(variables)}", {}, variables)
    for given in _OTHER_KEYS:
        yield from _effect(f"key {_pairs(given)}", given, {})


def _effect(cause, given, variables):
    """Nothing, if it is refused."""
    defaults = msgspec.structs.asdict(load_settings({}, {}))
    with suppress(UserError):
        loaded = msgspec.structs.asdict(load_settings(given, variables))
        changed = {name: _show(value) for name, value in loaded.items() if value != defaults[name]}
        yield f"setting {cause} gives {_pairs(changed) or 'the defaults'}"


def _pairs(values):
    return " ".join(f"{name}={value}" for name, value in sorted(values.items()))


def _show(value):
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = json.dumps(value).replace(f"/tmp/kvtier-{os.getuid()}/", "/tmp/kvtier-UID/")
    return text.replace(f'"{tempfile.gettempdir()}"', "TMPDIR")


def serving(lab):
    """A server with every tier, after a miss, a hit from disk and a miss in another namespace."""
    with ExitStack() as stack:
        variables = {"VLLM_NO_USAGE_STATS": "1", "VLLM_TARGET_DEVICE": "cpu"}
        stack.enter_context(mock.patch.dict(os.environ, variables))
        # Given a handler, the connector leaves kvtier's log where later tests look for it.
        log = logging.getLogger("kvtier")
        stack.enter_context(mock.patch.object(log, "handlers", [logging.NullHandler()]))
        from tests.vllm.rig import prompt, running, write_model

        remote = stack.enter_context(Valkey(lab.folder / "valkey"))
        flags = ("--disk", lab.disk, "--remote", remote.url, "--instance-id", "a", "--timeout", 30)
        server = lab.server(*flags)
        model, tokens = write_model(lab.folder / "model"), prompt(600)
        first, second = (
            stack.enter_context(
                running(model, server.connector() | {"engine_id": name}, dtype=dtype)
            )
            for name, dtype in (("first", "bfloat16"), ("second", "float16"))
        )
        server.wait_for_engines(2)
        first.ask(tokens)
        flush(server)
        until(lambda: not server.status()["tiers"]["remote"]["pending_writes"])
        server.clear("ram")
        hit, miss = first.ask(tokens + prompt(300)), second.ask(tokens)
        until(lambda: not server.status()["tickets"])

        yield from _metrics(server.metrics().text)
        yield from _connector(first.core.vllm_config)
        for name, words in (("status", []), ("explain", [hit.id]), ("explain", [miss.id])):
            output = kvtier(name, *words, "--json", "--socket", server.socket).stdout
            yield from _fields(f"json {name} ", json.loads(output))
        for route in _ROUTES:
            code, body = request(server, *route.format(id=hit.id).split())
            yield f"route {route} answers {code}"
            if body.startswith("{"):
                yield from _fields(f"route {route} ", json.loads(body))


def _fields(path, value):
    kinds = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}
    yield f"{path.strip()}: {kinds.get(type(value), 'number')}"
    if isinstance(value, dict):
        for name, child in value.items():
            yield from _fields(f"{path}.{name}", child)
    elif isinstance(value, list):
        for child in value:
            yield from _fields(f"{path}[]", child)


def _metrics(text):
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            if sample.name.endswith("_created"):
                continue
            yield f"metric {sample.name} is a {family.type}"
            for label, value in sample.labels.items():
                is_users = label in ("name", "engine", "instance_id")
                yield f"metric {sample.name} {label}={'*' if is_users else value}"


def _connector(vllm_config):
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
    from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorBase_V1

    from kvtier.vllm import KVTierConnector

    if issubclass(KVTierConnector, KVConnectorBase_V1):
        yield f"connector kvtier.vllm.{KVTierConnector.__name__}"
    for name, target in _project()["entry-points"]["vllm.general_plugins"].items():
        with mock.patch.dict(KVConnectorFactory._registry, clear=True):
            pkgutil.resolve_name(target)()
            for registered, load in KVConnectorFactory._registry.items():
                yield f"connector plugin {name} registers {load().__name__} as {registered}"
    registry = prometheus_client.CollectorRegistry()
    kinds = (prometheus_client.Counter, prometheus_client.Gauge, prometheus_client.Histogram)
    makers = {kind: functools.partial(kind, registry=registry) for kind in kinds}
    KVTierConnector.build_prom_metrics(vllm_config, makers, ["engine"], {0: ["0"]})
    yield from _metrics(prometheus_client.generate_latest(registry).decode())


def _project():
    return tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
