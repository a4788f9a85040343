"""Engines that start their own server: KVBM's set-up, and `kvtier run` once installed."""

import json
import os
import signal

import pytest

from kvtier.tools.harness.processes import wait_until
from kvtier.tools.harness.server import CacheServer
from kvtier.tools.harness.vllm import Engine
from tests.support.serving import (
    TINY_FLAGS,
    TINY_SPEED,
    ask,
    check_restores,
    prompt,
    settle,
    tiny_model,
)

TOKENS = prompt()
SPECULATION = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
SPECULATION |= {"prompt_lookup_min": 1}
OFFLOADING = """
kv-offloading-size: 0.25
kv-transfer-config:
  kv_connector: OffloadingConnector
  kv_role: kv_both
  kv_connector_extra_config:
    spec_name: TieringOffloadingSpec
    secondary_tiers:
      - type: fs
        root_dir: {folder}
"""


@pytest.fixture(scope="module")
def server(folder):
    """Not started: only its HTTP address is used."""
    return CacheServer(socket=folder / "unused", log=folder / "unused")


def port_of(server):
    return server.url.rpartition(":")[2]


def kvbm_engine(server, folder, *flags):
    env = {"DYN_KVBM_CPU_CACHE_GB": "0.2", "DYN_KVBM_DISK_CACHE_GB": "1"}
    env |= {"DYN_KVBM_DISK_CACHE_DIR": str(folder), "DYN_KVBM_DISABLE_DISK_OFFLOAD_FILTER": "1"}
    env |= {"DYN_KVBM_LEADER_WORKER_INIT_TIMEOUT_SECS": "120", "DYN_KVBM_METRICS": "true"}
    env |= {"DYN_KVBM_METRICS_PORT": port_of(server)}
    connector = {"kv_connector": "KVTierConnector", "kv_role": "kv_both"}
    env |= {"KVTIER_PREFILL_SPEED": str(TINY_SPEED)}
    flags = (*TINY_FLAGS, "--block-size", "128", *flags)
    return Engine(folder / "model", *flags, connector=connector, env=env, log=folder / "kvbm.log")


def run_engine(server, folder, programs, ours, *flags):
    engine = Engine(folder / "model", *TINY_FLAGS, *flags, log=folder / "run.log")
    ours = [*ours, "--http-port", port_of(server), "--prefill-speed", str(TINY_SPEED)]
    serve = [str(programs / "vllm"), *engine.command[1:]]
    engine.command = [str(programs / "kvtier"), "run", *ours, "--", *serve]
    return engine


def wait_until_gone(server):
    wait_until(lambda: not server.is_ready(), "the server to end after its engine", 30)


@pytest.mark.fault(1)
def test_kv_is_reused_only_by_the_same_weights_and_dtype(server, folder, release):
    tiny_model(folder / "model")
    with kvbm_engine(server, folder, "--speculative-config", json.dumps(SPECULATION)) as engine:
        check_restores(server, engine, max_tokens=12)
        ask(engine, TOKENS)
        settle(server, engine)
        assert server.status()["tiers"]["ram"]["capacity_bytes"] // 4096 == 200_000_000 // 4096
        assert "DYN_KVBM_DISABLE_DISK_OFFLOAD_FILTER" in engine.log.read_text()

        os.kill(server.status()["pid"], signal.SIGKILL)
        wait_until_gone(server)
        server.wait(60).wait_for_engines()
        assert ask(engine, TOKENS).cached == 512
    wait_until_gone(server)

    from_wheel = release.install("wheel", "vllm")
    tiers = ["--ram", "200MB", "--disk", str(folder)]
    with run_engine(server, folder, from_wheel, tiers, "--dtype", "bfloat16") as engine:
        cold = ask(engine, TOKENS)
        settle(server, engine)
        warm = ask(engine, TOKENS)
        assert (cold.cached, warm.cached) == (0, 512) and warm.agrees_with(cold)
    wait_until_gone(server)

    tiny_model(folder / "model", seed=1)
    (config := folder / "vllm.yaml").write_text(OFFLOADING.format(folder=folder))
    from_git = release.install("git", "vllm")
    with run_engine(server, folder, from_git, [], "--config", str(config)) as engine:
        assert server.status()["tiers"]["ram"]["capacity_bytes"] == 2**28
        assert server.status()["tiers"]["disk"]["chunks"]
        assert ask(engine, TOKENS).cached == 0
        settle(server, engine)
        assert ask(engine, TOKENS).cached == 512
