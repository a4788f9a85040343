"""DeepSeek V4-Flash's real KV layers, with FP8 KV and DSpark's drafts.

NixlConnector is real on both its sides, and moves the blocks over loopback.
"""

import functools
import json
import multiprocessing
import os
import subprocess
from pathlib import Path

import pytest
import torch
from vllm.distributed import nixl_utils
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.platforms.cpu import CpuPlatform
from vllm.utils.argparse_utils import FlexibleArgumentParser

from kvtier.tools.bench.systems import nixl
from kvtier.tools.vllm_command import wired
from tests.vllm import real_specs
from tests.vllm.rig import Rig, prompt

DSPARK = {"method": "dspark", "num_speculative_tokens": 5}
PREFILL = {"do_remote_decode": True, "do_remote_prefill": False}
FULL_BYTES = 3850.25  # of one token, in all layers of full attention


@pytest.fixture
def server(own_server):
    return own_server("--ram", "300MB")


@pytest.fixture
def start(engine, tmp_path, monkeypatch):
    monkeypatch.setattr(Rig, "rereads", False)

    def start(draft=DSPARK, layers=43, **more):
        model = real_specs.write_config(tmp_path / "model", real_specs.v4_flash(layers))
        more |= {"block_size": 256, "kv_cache_dtype": "fp8", "layout": "BLHNC"}
        with real_specs.inspecting_here():
            more["speculative_config"] = draft and dict(draft)
            return engine(real_specs.deepseek_v4, model=model, **more)

    return start


def in_a_child(test):
    """A process that has used NIXL may crash as Python ends, and a forked one skips that."""

    @functools.wraps(test)
    def forking(**fixtures):
        def run():
            torch.set_num_threads(1)  # OpenMP's threads stay with the parent
            test(**fixtures)

        child = multiprocessing.get_context("fork").Process(target=run)
        child.start()
        try:
            child.join(300)
            assert child.exitcode == 0
        finally:
            child.kill()

    return forking


def beside_nixl(role, server):
    """The connectors as `kvtier run` wires them."""
    theirs, variables = nixl(role)
    os.environ |= variables | {"UCX_MODULES": "^cuda"}  # it would find our double of the driver
    theirs["kv_connector_extra_config"] = {"num_threads": 0}
    multi = json.loads(wired(["--kv-transfer-config", json.dumps(theirs)])[-1])
    ours = multi["kv_connector_extra_config"]["connectors"][-1]
    ours["kv_connector_extra_config"] = {"socket": str(server.socket)}
    return multi


def turn(prefiller, decoder, tokens, max_tokens):
    """As the router does it. The prefiller keeps its blocks until the decoder has read them."""
    for rig in (prefiller, decoder):
        assert rig.core.reset_prefix_cache()
        rig.counted = dict.fromkeys(rig.counted, 0)
    first = prefiller.add(tokens, params=PREFILL)
    prefiller.run_until(lambda: first.finish_reason is not None)
    for worker in prefiller.workers:
        worker.gpu.synchronize()
    second = decoder.add(tokens, max_tokens, params=first.params)
    decoder.run_until(lambda: prefiller.step() or not prefiller.scheduler.requests)
    for rig, answer in ((prefiller, first), (decoder, second)):
        rig.drain()
        answer.sources = {source: count for source, count in rig.counted.items() if count}
    return first, second


@in_a_child
def test_a_pair_at_tp_2_beside_nixl(start, server, monkeypatch):
    # NIXL would pin the process to one core, and spin a thread for each worker.
    monkeypatch.setattr(CpuPlatform, "discover_numa_topology", list)
    calm = functools.partial(nixl_utils.nixl_agent_config, enable_prog_thread=False)
    monkeypatch.setattr(nixl_utils, "nixl_agent_config", calm)
    flags = {"tensor_parallel_size": 2, "max_num_batched_tokens": 256}
    prefiller = start(connector=beside_nixl("kv_producer", server), **flags)
    decoder = start(connector=beside_nixl("kv_consumer", server), **flags)

    tokens = prompt(1200)
    first, second = turn(prefiller, decoder, tokens, 130)
    assert first.sources == {"computed": 1200}
    assert second.sources == {"handoff": 1199, "computed": 1}
    assert any("NixlPullConnector" in (each.kv_connector_stats or {}) for each in decoder.stats)
    # Of four workers, one copy: five chunks of full attention, four windows at three checkpoints.
    assert len(server.files()) == 5 + 4 * 3

    first, second = turn(prefiller, decoder, tokens + second.tokens + prompt(70), 10)
    assert first.sources == {"ram": 1280, "computed": 120}  # with what the decoder generated
    assert second.sources == {"handoff": 1399, "computed": 1}


def test_a_long_prompt_takes_at_most_twice_its_full_attention(start, server):
    rig, tokens = start(blocks=640, max_model_len=24000), prompt(20000)
    layers = [layer for group in rig.workers[0].groups for layer in group if not layer.window]
    assert sum(layer.view[0].nbytes / layer.block_tokens for layer in layers) == FULL_BYTES
    assert rig.scheduler.num_lookahead_tokens == 5
    assert real_specs.preferred_layout(rig) == rig.layout
    history = tokens + rig.ask(tokens, 300).tokens
    server.wait_until_idle()
    for tier in ("ram", "disk"):
        assert 1 < server.status()["tiers"][tier]["used_bytes"] / FULL_BYTES / len(history) <= 2
    assert rig.ask(history + prompt(100)).sources["computed"] <= 100 + 512


def test_drafts_that_leap_past_a_chunks_end_leave_its_shortest_window(start):
    """The C4 compressors' window is 8 tokens, so vLLM frees it within one step of 5 drafts."""
    rig = start(layers=4, blocks=1024)
    for seed in range(20):
        tokens = [seed] * 250
        history = tokens + rig.ask(tokens, 50).tokens
        assert rig.ask(history).sources == {"ram": 256, "computed": 44}


def test_the_example_starts_this_set_up(tmp_path):
    doubles = {
        "kvtier": f'printf "%s\\n" "$@" >{tmp_path}/$$; mv {tmp_path}/$$ {tmp_path}/$$.command',
        "curl": f"until [ $(ls {tmp_path} | grep -c command) = 2 ]; do sleep 0.1; done",
        "vllm-router": "",
    }
    for name, script in doubles.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    example = Path(__file__).parents[2] / "examples/pd-deepseek-v4.sh"
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    subprocess.run([example], env=variables, check=True, timeout=60)
    parser, roles = FlexibleArgumentParser(), set()
    ServeSubcommand().subparser_init(parser.add_subparsers())
    for command in tmp_path.glob("*.command"):
        words = command.read_text().splitlines()
        flags = parser.parse_args(wired(words[words.index("serve") :]))
        assert (flags.tensor_parallel_size, flags.speculative_config) == (2, DSPARK)
        roles.add(flags.kv_transfer_config.kv_role)
    assert roles == {"kv_producer", "kv_consumer"}
