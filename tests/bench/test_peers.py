"""The peers' configurations for a GPU, as far as a CPU can check them."""

import shutil
from pathlib import Path
from types import SimpleNamespace as Plain

import pytest

from kvtier.errors import UserError
from kvtier.tools.bench import offloading, systems
from kvtier.tools.bench.facts import Shape
from kvtier.tools.bench.lmcache import LMCacheServer
from kvtier.tools.bench.options import Setup


def test_vllm_builds_its_tiers_from_our_configuration(tmp_path):
    import torch
    from vllm.config import KVTransferConfig
    from vllm.distributed.kv_transfer.kv_connector.v1.offloading import config as translation
    from vllm.engine.arg_utils import EngineArgs
    from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheConfig, KVCacheGroupSpec
    from vllm.v1.kv_offload.factory import OffloadingSpecFactory

    from tests.vllm.rig import write_model

    shape = Shape(1024, 4096, ranks=2, block_tokens=128)
    connector = offloading.connector(8 << 20, tmp_path / "disk", shape)
    engine = EngineArgs(
        model=str(write_model(tmp_path / "model")),
        skip_tokenizer_init=True,
        enforce_eager=True,
        block_size=128,
        max_model_len=1024,
        kv_transfer_config=KVTransferConfig(**connector),
    ).create_engine_config()
    engine.cache_config.kv_cache_layout = "LBNHC"
    layer = FullAttentionSpec(block_size=128, num_kv_heads=1, head_size=64, dtype=torch.float16)
    cache = KVCacheConfig(32, [], [KVCacheGroupSpec(["layer"], layer)])
    spec = OffloadingSpecFactory.create_spec(translation.build_offloading_config(engine, cache))
    assert spec.kv_bytes_per_chunk == 2 * layer.page_size_bytes  # 256 tokens
    assert spec.num_chunks * spec.kv_bytes_per_chunk == 4 << 20
    assert not spec.offload_prompt_only

    manager, pools = spec.get_manager(), f"*{connector['engine_id']}*"
    try:
        assert any((tmp_path / "disk").rglob("*.json"))
        assert any(Path("/dev/shm").glob(pools))
        offloading.remove_pools(connector["engine_id"])
        assert not any(Path("/dev/shm").glob(pools))
    finally:
        manager.shutdown()


def test_offloading_may_not_fill_the_disk(tmp_path, monkeypatch):
    usage = Plain(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    peer = systems.Offloading("peer", Plain(url="", model=""), tmp_path, disk_size=300)
    (tmp_path / "rank").mkdir()
    (tmp_path / "rank/blocks").write_bytes(bytes(300))
    for usage.free in (700, 200):  # another program has written the difference
        peer.check_quota()
    (tmp_path / "more").write_bytes(bytes(1))
    usage.free = 199
    with pytest.raises(UserError, match="outgrew --disk-size"):
        peer.check_quota()


@pytest.mark.parametrize(("on_cpu", "mode"), [(True, "engine_driven"), (False, "lmcache_driven")])
def test_lmcache_gets_its_default_for_the_device_and_a_thread_a_worker(tmp_path, on_cpu, mode):
    shape = Shape(1024, 4096, ranks=2, shards=4, on_cpu=on_cpu)
    server = LMCacheServer("lmcache-default", Setup(), tmp_path, tmp_path / "log", shape)
    assert server.connector["kv_connector_extra_config"]["lmcache.mp.mp_transfer_mode"] == mode
    assert f"--supported-transfer-mode {mode}" in " ".join(server.command)
    assert "--max-workers 8" in " ".join(server.command)
