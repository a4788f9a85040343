"""The routing of docs/guides/fleet.md, as it is written there, but for the addresses."""

import json
import re
import shlex
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from kvtier.tools.harness.processes import HOST, free_port, together, wait_until
from tests.e2e.forked import ForkedEngine
from tests.support.network import Network
from tests.support.routers import KvRouter
from tests.support.servers import ForkedServer, frozen
from tests.support.serving import FLAGS, TINY_SPEED, post, prompt, tiny_model

PAGE = (Path(__file__).parents[2] / "docs/guides/fleet.md").read_text()
*_, ENGINE, ROUTER = re.findall(r"```sh\n(.*?)```", PAGE.replace("\\\n", ""), re.S)
# The device holds 1,280 tokens, so other conversations soon push one out.
SMALL = (*FLAGS, "--max-model-len", "1024", "--kv-cache-memory-bytes", str(1280 * 2048))
CHAT = "/v1/chat/completions"


def words_of(command, replacements):
    for old, new in replacements.items():
        assert old in command
        command = command.replace(old, new)
    return shlex.split(command)


@pytest.fixture(scope="module")
def fleet(folder):
    """The router, and the engines by their URLs. Each has a server of its own."""
    model = tiny_model(folder / "model")
    (model / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content }} {% endfor %}"
    )
    engines, addresses = {}, {}
    with Network().entered(), ExitStack() as stack:
        for node in ("node-a", "node-b"):
            socket, port = folder / node, free_port()
            server = ForkedServer("--ram", "64MB", socket=socket, log=folder / f"{node}-server.log")
            stack.enter_context(server)
            ours = {"/tmp/kvtier.sock": str(socket), "5557": str(port)}
            flags, env = words_of(ENGINE, ours)[3:], {"KVTIER_PREFILL_SPEED": str(TINY_SPEED)}
            engine = ForkedEngine(model, *SMALL, *flags, env=env, log=folder / f"{node}.log")
            engines[engine.url] = engine
            addresses[f"http://{node}:8000"] = engine.url
            addresses[f"tcp://{node}:5557"] = f"tcp://{HOST}:{port}"
        stack.enter_context(together(*engines.values()))
        for engine in engines.values():
            stack.callback(engine.kill)
        flags = words_of(ROUTER, addresses)[1:]
        yield stack.enter_context(KvRouter(*flags, log=folder / "router.log")), engines


def chat(tokens, **more):
    message = {"role": "user", "content": " ".join(f"w{token}" for token in tokens)}
    return {"model": "chat", "messages": [message], "max_tokens": 1} | more


def flood(engines):
    for url in [*engines] * 2:
        post(url + CHAT, chat(prompt(700)))


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_a_chat_goes_to_the_node_whose_cache_has_it(fleet):
    router, engines = fleet
    for url in engines:

        def is_followed(url=url):
            post(url + CHAT, body := chat(prompt(100)))
            return 0 < int(router.route(CHAT, body)[1]["new_prefill_tokens"]) < 100

        wait_until(is_followed, "the router to subscribe", 30)
    openings = [(url, prompt(520)) for url in [*engines] * 3]
    for url, tokens in openings:
        assert cached(json.loads(post(url + CHAT, chat(tokens)))) == 0
    flood(engines)
    for url, tokens in openings:
        reply, decision = router.route(CHAT, chat(tokens + prompt(20)))
        assert (decision["worker_url"], cached(reply)) == (url, 512)
        assert int(decision["new_prefill_tokens"]) == 540 - int(512 * 0.8)  # RAM's credit


def test_a_salted_chat_stays_on_its_node(fleet):
    router, engines = fleet
    sessions = {f"session-{number}": prompt(520) for number in range(6)}

    def turn(name):
        sessions[name] += prompt(20)
        body = chat(sessions[name], cache_salt=name)
        return cached(json.loads(post(router.url + CHAT, body, {"X-Session-ID": name})))

    # Only load spreads them. An idle fleet would get them all on one node, with any flags.
    first, second = engines.values()
    before = len(router.decisions())
    with ThreadPoolExecutor(len(sessions)) as threads, frozen(first), frozen(second):
        hits = threads.map(turn, sessions)
        wait_until(lambda: router.decisions()[before + len(sessions) - 1 :], "the routing", 30)
    assert set(hits) == {0}
    assert {each["worker_url"] for each in router.decisions()[before:]} == set(engines)
    for _ in range(2):
        flood(engines)
        assert set(map(turn, sessions)) == {512}
