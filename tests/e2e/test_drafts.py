"""A draft model with KV of its own."""

import json

import torch
from safetensors.torch import load_file, save_file

from tests.support.serving import check_restores, tiny_model


def dflash_draft(folder):
    tiny_model(folder, "qwen3", seed=1, num_hidden_layers=1)
    weights = load_file(folder / "model.safetensors")
    del weights["model.embed_tokens.weight"], weights["lm_head.weight"]  # it uses the target's
    weights = {name.removeprefix("model."): tensor for name, tensor in weights.items()}
    weights |= {"fc.weight": torch.randn(128, 128) / 10, "hidden_norm.weight": torch.ones(128)}
    save_file(weights, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config |= {"architectures": ["DFlashDraftModel"], "block_size": 4, "num_target_layers": 2}
    config["dflash_config"] = {"mask_token_id": 3, "target_layer_ids": [0]}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_dflash(serve, server, folder):
    """Its random drafts are not accepted, so the output shows only the target's KV."""
    speculation = {"method": "dflash", "num_speculative_tokens": 3}
    speculation["model"] = str(dflash_draft(folder / "draft"))
    with serve({"kind": "qwen3"}, "--speculative-config", json.dumps(speculation)) as engine:
        check_restores(server, engine, 800)
        assert engine.metrics().total("vllm:spec_decode_num_draft_tokens_total")
