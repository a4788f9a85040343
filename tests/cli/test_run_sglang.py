import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from kvtier.errors import UserError
from kvtier.sglang import flags
from kvtier.tools import sglang_command
from kvtier.tools.bench.own.command import parse
from kvtier.tools.launch import plan_launch
from kvtier.tools.sglang_command import wired
from tests.support.servers import command

DOCS = Path(__file__).parents[2] / "docs"
SERVE = ["sglang", "serve", "model"]
# Stands in for SGLang where only its arguments and its server matter.
SHOWS_ITS_SERVER = """
import json, sys
from kvtier import protocol, settings
from kvtier.protocol import client
status = client.ask(settings.load_settings({}).socket, protocol.Command("status"))
print(json.dumps([sys.argv[1:], status["tiers"]["ram"]["capacity_bytes"]]))
"""


@pytest.mark.parametrize(
    "launcher",
    [
        SERVE,
        ["/opt/bin/sglang", "serve", "--model-path", "model"],
        ["python3", "-u", "-m", "sglang.launch_server", "--model-path", "model"],
        ["numactl", "-N", "0", *SERVE],
    ],
)
def test_the_flags_are_those_of_the_manual(launcher):
    (example,) = re.findall(r"sglang serve MODEL (.*?)```", (DOCS / "sglang.md").read_text(), re.S)
    *documented, config = shlex.split(example.replace("\\\n", ""))
    *added, ours = wired(launcher)[len(launcher) :]
    assert added == documented
    assert json.loads(ours) | {"linker_extra_config": {"ram": "50GB"}} == json.loads(config)
    assert sglang_command.launcher_flags(launcher) == ["--model-path", "model"]


def test_the_manual_lists_every_flag_that_is_refused():
    page = (DOCS / "models.md").read_text()
    assert [flag for flag in flags.REFUSED if f"`{flag}`" not in page] == []


@pytest.mark.parametrize("given", [["--page-size", "128"], ["--page-size=128"]])
def test_a_page_size_is_kept(given):
    assert "64" not in wired([*SERVE, *given])


def test_flags_that_were_set_by_hand_keep_their_settings():
    config = flags.CONFIG | {"linker_extra_config": {"ram": "2GB"}}
    by_hand = [flags.ENABLE_FLAG, flags.BACKEND_FLAG, "dynamic", flags.CONFIG_FLAG]
    arguments = wired([*SERVE, *by_hand, json.dumps(config)])
    assert json.loads(arguments[-1]) == config
    assert plan_launch({"ram": "1GB"}, arguments).set_up.settings.ram == 2 * 10**9


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("--enable-hierarchical-cache --hicache-ratio=3", "-cache, --hicache-ratio from the comm"),
        ("--hicache-size 100", "drop --hicache-size"),
        ("--enable-lmcache", "drop --enable-lmcache"),
        ("--disable-radix-cache", "drop --disable-radix-cache"),
        (f"{flags.BACKEND_FLAG} mooncake", "-backend mooncake: SGLang takes one linker"),
        (f"""{flags.CONFIG_FLAG} '{{"linker": "Other"}}'""", "has linker 'Other'"),
        (f"""{flags.CONFIG_FLAG} '{{"load_mode": "layer_wise"}}'""", "needs 'prefetch'"),
        (f"""{flags.CONFIG_FLAG} '{{"prefetch_async_lookup": true}}'""", "drop prefetch_async"),
        (f"""{flags.CONFIG_FLAG} '{{"linker_extra_config": 1}}'""", "must be a JSON object"),
        (f"{flags.CONFIG_FLAG} linker=ours", "must be a JSON object in quotes"),
    ],
)
def test_flags_that_conflict_are_named(given, message):
    with pytest.raises(UserError, match=message):
        wired([*SERVE, *shlex.split(given)])


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_sglangs_own_file_of_flags_is_read_too(tmp_path, ending):
    def with_file(*lines):
        (tmp_path / "flags.yaml").write_bytes(ending.join([*lines, ""]).encode())
        return wired([*SERVE, "--config", str(tmp_path / "flags.yaml")])

    assert "64" not in with_file("page-size: 32", "enable-hierarchical-cache: false")
    with pytest.raises(UserError, match=r"drop --enable-lmcache from '.*flags.yaml'"):
        with_file("enable_lmcache: true")
    with pytest.raises(UserError, match="Move unified-cache-external-linker-backend from"):
        with_file("unified-cache-external-linker-backend: mooncake")


def test_run_starts_a_server(tmp_path):
    (tmp_path / "sglang").mkdir()
    (tmp_path / "sglang/launch_server.py").write_text(SHOWS_ITS_SERVER)
    launcher = [sys.executable, "-m", "sglang.launch_server", "--model-path", "model"]
    run = command("run", "--ram", "8MiB", "--http-port", "0", "--", *launcher)
    output = subprocess.check_output(run, cwd=tmp_path, timeout=60)
    assert json.loads(output) == [wired(launcher)[3:], 8 << 20]


@pytest.mark.parametrize(
    ("flag", "given", "message"),
    [
        ("--enable-hierarchical-cache", (), "adds each cache itself"),
        (flags.ENABLE_FLAG, (), "adds each cache itself"),
        ("--admin-api-key=secret", (), "would take that key"),
        ("--tp-size=2", ("device",), "--max-total-tokens instead"),
    ],
)
def test_what_the_benchmark_cannot_measure(flag, given, message):
    with pytest.raises(UserError, match=message):
        parse([*SERVE, flag], frozenset(given))
