"""vLLM's own offloading, a peer: its OffloadingConnector with RAM and a file system tier."""

import math
import uuid
from pathlib import Path
from typing import Any

from kvtier.tools.bench import CHUNK_TOKENS
from kvtier.tools.bench.facts import Shape

NAME = "vllm-offloading"


def connector(ram: int, disk: Path, shape: Shape) -> dict[str, Any]:
    return {
        "kv_connector": "OffloadingConnector",
        "kv_role": "kv_both",
        "engine_id": f"kvtier-bench-{uuid.uuid4().hex}",
        "kv_connector_extra_config": {
            "spec_name": "TieringOffloadingSpec",
            # Each data-parallel rank has a pool of this size, which its shards share.
            "cpu_bytes_to_use": ram // shape.ranks,
            # As large as the other caches' chunks. By default each block is a file.
            "blocks_per_chunk": math.ceil(CHUNK_TOKENS / shape.block_tokens),
            "offload_prompt_only": False,  # answers come back in the next prompt
            "secondary_tiers": [{"type": "fs", "root_dir": str(disk)}],
        },
    }


def remove_pools(engine_id: str) -> None:
    """An engine that is killed leaves its pools behind, and they hold their RAM."""
    for pool in Path("/dev/shm").glob(f"vllm_offload_{engine_id}*"):
        pool.unlink(missing_ok=True)
