"""SmolLM2, started from the wheel as a user does, and vLLM beside it on the same server."""

import subprocess

import pytest

from kvtier.tools.harness.sglang import SglangEngine
from tests.e2e.forked import ForkedEngine
from tests.e2e.sglang.engines import ENV, PYTHON, ForkedSglang, ask, command, miss
from tests.support import serving
from tests.support.serving import SMOLLM, prompt, settle, sources, stories, tiny_model


def check_exact(server, engine, tokens, on_device, tier):
    warm = ask(engine, tokens)
    assert sources(server, warm) == {tier: 256, "computed": 8}
    assert (warm.text, warm.logprobs) == (on_device.text, on_device.logprobs)
    settle(server, engine)


def test_ram_disk_and_a_restart_give_a_device_hits_log_probabilities(server, folder, release):
    serving.download_smollm()
    installed = release.install("wheel", "sglang")
    run = [str(installed / "kvtier"), "run", "--socket", str(server.socket), "--"]
    serve = [str(installed / "sglang"), "serve", SMOLLM, *command(SMOLLM)[5:]]
    tokens = prompt(264)
    with SglangEngine([*run, *serve], folder / "smollm.log", ENV) as engine:
        assert ask(engine, tokens).cached == 0
        on_device = ask(engine, tokens)
        assert sources(server, on_device) == {"device": 256, "computed": 8}
        settle(server, engine)
        check_exact(server, engine, tokens, on_device, "ram")
        server.clear("ram")
        check_exact(server, engine, tokens, on_device, "disk")
    with ForkedSglang(SMOLLM, server, log=folder / "restarted.log", prefill_speed=None) as engine:
        check_exact(server, engine, tokens, on_device, "ram")


def test_vllm_and_sglang_share_a_server_but_no_chunk(server, folder):
    model, tokens = tiny_model(folder / "tiny"), prompt()
    connector = server.connector(prefill_speed=serving.TINY_SPEED)
    vllm = ForkedEngine(model, *serving.TINY_FLAGS, connector=connector, log=folder / "vllm.log")
    with vllm, ForkedSglang(model, server, log=folder / "sglang.log") as sglang:
        server.wait_for_engines(2)
        theirs = serving.ask(vllm, tokens)
        settle(server, vllm)
        ours = miss(server, sglang, tokens)
        assert {"sglang", "vllm"} <= set(stories(server, ours)[-1]["differing_fields"])
        for tier in ("ram", "disk"):
            warm = [serving.ask(vllm, tokens), ask(sglang, tokens)]
            for reply, cold in zip(warm, (theirs, ours), strict=True):
                assert sources(server, reply) == {tier: 512, "computed": 8}
                assert reply.agrees_with(cold)
            settle(server, vllm, sglang)
            server.clear("ram")


def test_each_environment_lacks_the_other_engine():
    with pytest.raises(ModuleNotFoundError):
        import sglang  # noqa: F401
    found = "import importlib.util as u, kvtier.cli, kvtier.vllm; print(u.find_spec('vllm'))"
    assert subprocess.check_output([PYTHON, "-c", found], text=True) == "None\n"
