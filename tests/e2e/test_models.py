"""The models and topologies that vLLM's CPU build can run, tiny and with random weights."""

import json

import torch
from safetensors.torch import save_file

from kvtier.tools.harness.server import CacheServer
from tests.e2e.forked import ForkedEngine
from tests.e2e.models import DEEPSEEK, GEMMA, QWEN
from tests.support.serving import (
    TINY_FLAGS,
    TINY_SPEED,
    ask,
    check_fan_out,
    check_handoff_against_decoding,
    check_restores,
    decoded,
    prompt,
    settle,
    sources,
    stories,
    tiny_model,
)


def adapter(folder):
    folder.mkdir()
    torch.manual_seed(0)
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    name = "base_model.model.model.layers.0.self_attn.v_proj.lora_{}.weight"
    tensors = {name.format("A"): torch.randn(8, 128), name.format("B"): torch.randn(128, 8) / 30}
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def test_a_sliding_window_hybrid_in_two_pipeline_stages(serve, server):
    worker = "tests.e2e.staged_worker.StagedWorker"
    with serve(GEMMA, "--pipeline-parallel-size", "2", "--worker-cls", worker) as engine:
        check_restores(server, engine)
        check_fan_out(server, engine)


def test_mla_on_two_ranks_is_stored_once(serve, server):
    flags = ["--tensor-parallel-size", "2", "--max-num-batched-tokens", "2048"]
    flags += ["--attention-backend", "CPU_MLA"]  # also on CPUs with AMX
    with serve(DEEPSEEK, *flags) as engine:
        tokens, expected = decoded(server, engine, 512)
        assert server.status()["tiers"]["disk"]["chunks"] == 2
        for tier in ("ram", "disk"):
            warm = ask(engine, tokens)
            assert sources(server, warm) == {tier: 512, "computed": 1}
            assert warm.agrees_with(expected)
            server.clear("ram")
        check_handoff_against_decoding(server, engine)


def test_a_recurrent_hybrid(serve, server):
    """In bfloat16 vLLM's own prefix hit rounds unlike its first pass, so that is the reference."""
    with serve(QWEN, "--dtype", "bfloat16", "--enable-prefix-caching") as engine:
        tokens = prompt()
        assert ask(engine, tokens).cached == 0
        expected = ask(engine, tokens)
        hit = expected.cached  # a block is as large as the state, whose dtype depends on the CPU
        assert sources(server, expected) == {"device": hit, "computed": 520 - hit}
        other = ask(engine, [*prompt(hit), *tokens[hit:]])
        assert not other.agrees_with(expected), "this model would not notice wrong KV"
        settle(server, engine)
        for tier in ("ram", "disk"):
            warm = ask(engine, tokens)
            assert sources(server, warm) == {tier: hit, "computed": 520 - hit}
            assert warm.agrees_with(expected)
            settle(server, engine)
            server.clear("ram")
        check_handoff_against_decoding(server, engine)


def test_an_adapter_has_its_own_kv(serve, server, folder):
    flags = ["--enable-lora", "--lora-modules", f"adapter={adapter(folder / 'adapter')}"]
    with serve({}, *flags) as engine:
        tokens = prompt()
        base = ask(engine, tokens)
        settle(server, engine)
        adapted = ask(engine, tokens, model="adapter")
        assert adapted.cached == 0 and not adapted.agrees_with(base)
        check_restores(server, engine, model="adapter")


def test_tensor_parallel_ranks(serve, server):
    with serve({}, "--tensor-parallel-size", "2") as engine:
        check_restores(server, engine)


def test_data_parallel_ranks_share_a_server_that_other_caches_names_have_sized(folder):
    server = CacheServer(socket=folder / "unused", log=folder / "unused")  # only for its address
    text = f"local_disk: file://{folder}/theirs/\nmax_local_disk_size: 0.5\nlocal_cpu: true"
    (file := folder / "lmcache.yaml").write_text(text)
    keys = {"http_port": server.url.rpartition(":")[2], "prefill_speed": TINY_SPEED}
    ours = {"kv_connector": "KVTierConnector", "kv_role": "kv_both"}
    multi = {"kv_connector": "MultiConnector", "kv_role": "kv_both"}
    multi["kv_connector_extra_config"] = {
        "connectors": [ours | {"kv_connector_extra_config": keys}]
    }
    flags = ["--data-parallel-size", "2", "--api-server-count", "1", "--kv-offloading-size", ".125"]
    env, log = {"LMCACHE_CONFIG_FILE": str(file)}, folder / "replicas.log"
    model = tiny_model(folder / "replicas")
    with ForkedEngine(model, *TINY_FLAGS, *flags, connector=multi, env=env, log=log) as engine:
        server.wait_for_engines(2)
        tiers = server.status()["tiers"]
        assert (tiers["ram"]["capacity_bytes"], tiers["disk"]["capacity_bytes"]) == (2**28, 2**30)
        assert log.read_text().count("has no effect: RAM is always a tier") == 1
        tokens, replies = prompt(), []
        for rank in (0, 1):
            replies.append(ask(engine, tokens, headers={"X-data-parallel-rank": str(rank)}))
            settle(server, engine)
        first, second = (stories(server, reply)[0] for reply in replies)
        assert first["engine"] != second["engine"]
        assert second["tokens"] == {"ram": 512, "computed": 8}
        assert replies[1].agrees_with(replies[0])
