"""A few layers of each family that has ring buffers, and a DFlash draft, from vLLM's classes.

DeepSeek V4.1's layers are all its own. The others have their own rings and compressed keys, beside
vLLM's common attention layer and with no recurrent one.
"""

import pytest

from tests.vllm import real_specs
from tests.vllm.fake_model import NEWEST
from tests.vllm.rig import prompt

# With the tokens that a hit of 1,024 saves, and those that a hand-off of 1,100 does.
FAMILIES = {
    "deepseek_v41": (896, 960),
    "glm5_next": (1024, 1024),
    "qwen4_exp": (1024, 1024),
    "dflash": (1024, 1099),
}
if NEWEST:
    FAMILIES |= {"step5": (1024, 1024), "hy_v4_flash": (1024, 1024)}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_restore_and_a_hand_off(engine, model, tmp_path, family):
    def start(role):
        flags = {"model": model, "layout": "BLHNC", "block_size": 256, "blocks": 128}
        if family == "deepseek_v41":
            flags["model"] = real_specs.write_config(tmp_path / "model", real_specs.v41())
            flags |= {"block_size": 64, "max_model_len": 1280, "max_num_batched_tokens": 256}
            flags["language_model_only"] = True
        if family == "dflash":
            folder = real_specs.write_config(tmp_path / "draft", real_specs.dflash_draft())
            draft = {"method": "dflash", "model": str(folder), "num_speculative_tokens": 2}
            flags["speculative_config"] = draft
        with real_specs.inspecting_here():
            return engine(getattr(real_specs, family), role, **flags)

    prefiller, decoder = start("kv_producer"), start("kv_consumer")
    tokens, (hit, handed) = prompt(1100), FAMILIES[family]
    params = prefiller.ask(tokens, params={"do_remote_decode": True}).params
    answer = decoder.ask(tokens, 5, params=params)
    assert answer.sources == {"handoff": handed, "computed": 1100 - handed}
    assert prefiller.ask(tokens, 5).sources == {"ram": hit, "computed": 1100 - hit}
