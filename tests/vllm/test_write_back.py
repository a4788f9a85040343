"""With no disk, the device and RAM add up."""

import contextlib
import tempfile
from pathlib import Path

import pytest

from tests.vllm.conftest import Server
from tests.vllm.rig import prompt

DEVICE_CHUNKS = 64


@pytest.fixture
def diskless(engine, server):
    """Starts a server whose RAM holds as much as a device."""
    probe = engine()
    server.wait_for_engines()
    probe.ask(prompt(257))
    server.wait_until_idle()
    ram = DEVICE_CHUNKS * server.status()["tiers"]["ram"]["used_bytes"]
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")))

        def start(*flags):
            paths = {"socket": folder / "socket", "log": folder / "log"}
            return stack.enter_context(Server("--ram", f"{ram}B", *flags, **paths))

        yield start


def rig_on(engine, server, **arguments):
    rig = engine(server=server, blocks=4 * DEVICE_CHUNKS + 1, **arguments)
    rig.rereads = False
    return rig


def cycle(rig, prompts, rounds, at_once=1, **arguments):
    """The share of whole chunks that hit. Each request follows the last without a pause."""
    answers = []
    for tokens in prompts * rounds:
        answers.append(rig.add(tokens, 2, **arguments))
        rig.run_until(lambda: sum(each.finish_reason is None for each in answers) < at_once)
    rig.drain()
    return sum(each.cached for each in answers) / sum(len(each.prompt) - 1 for each in answers)


@pytest.mark.parametrize(("count", "chunks"), [(25, 4), (10, 10)])
@pytest.mark.parametrize("policy", ["reuse", "lru"])
def test_prompts_that_cycle_through_most_of_both_hit(
    engine, diskless, no_hurry, count, chunks, policy
):
    rig = rig_on(engine, server := diskless("--eviction-policy", policy))
    prompts = [prompt(chunks * 256 + 1) for _ in range(count)]
    cycle(rig, prompts, 2)
    assert cycle(rig, prompts, 2) >= 0.9
    assert server.status()["sizing"]["ram"]["1x"] == pytest.approx(0.75, abs=0.02)


def test_without_write_back_ram_only_repeats_the_device(engine, diskless):
    rig = rig_on(engine, diskless("--no-write-back", "--eviction-policy", "lru"))
    assert cycle(rig, [prompt(1025) for _ in range(25)], 2) < 0.1


def test_every_byte_is_right_when_requests_outrun_the_write_backs(engine, diskless):
    rig = rig_on(engine, server := diskless(), speed=10**6)
    assert cycle(rig, [prompt(300 * (1 + n % 9)) for n in range(18)], 3, at_once=5) > 0
    server.wait_until_idle()


def test_after_a_reset_ram_keeps_its_copies(engine, diskless):
    rig = rig_on(engine, diskless("--eviction-policy", "lru"))
    prompts = [prompt(2049) for _ in range(12)]
    for tokens in prompts:
        rig.ask(tokens)
    assert [rig.ask(tokens).cached for tokens in prompts[-7:]] == [2048] * 7


def test_a_hand_off_gets_what_only_the_device_had(engine, diskless):
    server = diskless()
    prefiller, decoder = (
        rig_on(engine, server, role=role) for role in ("kv_producer", "kv_consumer")
    )
    prompts = [prompt(2049) for _ in range(12)]
    cycle(prefiller, prompts, 1)
    answer = prefiller.ask(prompts[-3], params={"do_remote_decode": True}, cold=False)
    assert answer.sources["device"] == 2048
    assert decoder.ask(prompts[-3], params=answer.params).sources == {
        "handoff": 2048,
        "computed": 1,
    }


@pytest.mark.fault(25)
def test_an_erased_tenant_is_not_written_back(engine, diskless):
    rig = rig_on(engine, server := diskless())
    rig.ask(tokens := prompt(2049), cache_salt="secret")
    server.call("/clear?tenant=secret", "POST")
    cycle(rig, [prompt(2049) for _ in range(10)], 1)
    assert rig.ask(tokens, cache_salt="secret").cached == 0


@pytest.mark.fault(24)
def test_a_burst_takes_nothing_that_a_quiet_tenant_has_in_ram(engine, diskless):
    rig = rig_on(engine, diskless(), max_num_batched_tokens=4096)
    ours = [prompt(1025) for _ in range(6)]
    cycle(rig, ours, 1, cache_salt="quiet")
    cycle(rig, [prompt(2049) for _ in range(24)], 1, at_once=4, cache_salt="loud")
    assert [rig.ask(tokens, cache_salt="quiet").cached for tokens in ours] == [1024] * 6
