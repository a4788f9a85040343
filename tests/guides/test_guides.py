"""Follows each guide with real vLLM and a tiny model, and checks what the page promises."""

import json
import re
import tempfile
import urllib.request
from pathlib import Path

import pytest

from kvtier.tools.bench.results import load
from kvtier.tools.bench.text import WORDS
from kvtier.tools.harness.processes import wait_until
from tests.guides.pages import DOCS, blocks_of
from tests.guides.shell import open_shell
from tests.support.serving import post, prompt, tiny_model

pytestmark = pytest.mark.e2e

SERVER = blocks_of(DOCS / "guides/node.md")[0].script
WHOLE_CHUNKS = 768  # of the guides' prompt, which has 1,000 tokens here
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@pytest.fixture(scope="module")
def folder():
    with tempfile.TemporaryDirectory(prefix="kvtier-test-", dir="/var/tmp") as name:
        yield Path(name)


@pytest.fixture(scope="module")
def model(folder):
    """It knows the benchmarks' words, or all their prompts would be one."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    path = tiny_model(folder / "model")
    words = [f"other{n}" for n in range(256 - len(WORDS))] + WORDS
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, words[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(path)
    return path


@pytest.fixture(scope="module")
def joined(folder, model):
    """A shell that has followed node.md, and the output of its check."""
    with open_shell(folder / "node", model, VLLM_SERVER_DEV_MODE="1") as shell:
        with shell.following("node.md") as step:
            step("1. Start the server")
            step("2. Join the engines")
            wait_for_engines(shell)
            checked = step("3. Check it")
        yield shell, checked


@pytest.fixture
def node(joined):
    """That node with nothing cached, and its server stopped."""
    shell, _ = joined
    empty_device(shell)
    shell.stop("kvtier serve")
    shell.run("rm -rf /mnt/nvme/kv")
    return shell


def call(shell, url, body=None, **headers):
    with shell.network.entered():
        return json.loads(DIRECT.open(url).read() if body is None else post(url, body, headers))


def status(shell):
    return call(shell, "http://127.0.0.1:6880/status")


def ask(shell, tokens, name="any", **fields):
    body = {"prompt": tokens, "max_tokens": 1} | fields
    call(shell, "http://127.0.0.1:8000/v1/completions", body, **{"X-Request-Id": name})


def wait_for_engines(shell, count=1):
    wait_until(lambda: sum(e["ready"] for e in status(shell)["engines"]) == count, "the engines")


def empty_device(shell):
    """vLLM refuses until its stores are done."""
    url = "http://127.0.0.1:8000/reset_prefix_cache"
    wait_until(lambda: call(shell, url, {})["success"], "the stores")


def wait_for_writes(shell):
    def is_idle():
        now = status(shell)
        return not (now["pins"] or any(t.get("pending_writes") for t in now["tiers"].values()))

    empty_device(shell)
    wait_until(is_idle, "the writes")


def wait_for_store(shell):
    """A server is ready before its store's client is. An erasure has to reach the store."""
    shell.run("until curl -sf -X POST localhost:6880/clear?tenant=nobody; do sleep 1; done")
    wait_until(lambda: status(shell)["tiers"]["remote"]["queues"][0]["up"], "the store")


def sources(output):
    """What `kvtier explain` counts, for each engine."""
    return [
        {
            name: int(n.replace(",", ""))
            for name, n in re.findall(r"^  (\w+) +([\d,]+)$", part, re.M)
        }
        for part in output.split("Engine '")[1:]
    ]


def runs(shell):
    (results,) = shell.folder.glob("bench-results/*")
    found = {run.system: run for run in load(results).runs}
    assert (results / "report.html").exists()
    assert not any(request.error for run in found.values() for request in run.requests)
    return found


def test_first_hour(folder, model):
    # With no socket, `kvtier status` would also find the servers of other tests.
    socket = str(folder / "first.sock")
    with (
        open_shell(folder / "first", model, KVTIER_SOCKET=socket) as shell,
        shell.following("first-hour.md") as step,
    ):
        assert re.search(r"^ok +copies ", step("2. Check the machine and the model"), re.M)
        step("3. Start the engine with the cache")
        wait_for_engines(shell)
        assert sources(step("4. See a hit")) == [{"ram": WHOLE_CHUNKS, "computed": 232}]
        shell.stop("kvtier run")
        step("5. Measure the gain")
        assert runs(shell)["kvtier"].sources["ram"] > 0


def test_node(joined):
    assert "kvtier_engines 1.0" in joined[1]


def test_sizing(node):
    with node.following("sizing.md") as step:
        step("1. Record")
        wait_for_engines(node)
        # 37 MB of KV, which the smallest size cannot hold.
        for tokens in [prompt(1540) for _ in range(12)] * 2:
            ask(node, tokens)
        trace = node.folder / "trace.jsonl"
        wait_until(lambda: trace.read_text().count("\n") == 24, "the trace")
        assert "24 trace.jsonl" in step("2. Read the live estimate")
        rates = re.findall(r" reuse +([\d.]+)%", step("3. Try other sizes"))
        assert float(rates[0]) < 49.9 and rates[1:] == ["49.9"] * 5
        step("4. Replay it on a real engine")
        replayed = runs(node)["kvtier"]
        assert (len(replayed.requests), replayed.sources["computed"]) == (24, 12 * (1540 + 4))
        step("5. Apply it")
        assert status(node)["tiers"]["disk"]["capacity_bytes"] == 10**9


def test_tenants(node):
    with node.following("tenants.md") as step:
        acme = step("1. Give each tenant a salt").strip()
        step("2. Set the limits")
        assert sources(step("3. Check that they are apart")) == [{"computed": 1000}]
        wait_for_writes(node)
        (globex,) = status(node)["tenants"].keys() - {acme, "unsalted"}
        step("4. Give one tenant more")
        tenants = status(node)["tenants"]
        assert tenants[acme]["share_bytes"]["ram"] > tenants[globex]["share_bytes"]["ram"] == 10**7
        assert f"Erased the tenant {acme}" in step("5. Erase one")
    files = node.folder.glob("nvme/kv/kvtier/v1/*/*")
    assert [file.suffix for file in files] == [f".{globex}"] * 3


def test_fleet(node):
    lines = [
        {"timestamp": 1000 * turn + user, "input_length": 512 * turn, "hash_ids": ids[:turn]}
        for turn in range(1, 9)
        for user, ids in enumerate(list(range(100 * n, 100 * n + 8)) for n in range(5))
    ]
    (node.folder / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))
    with node.following("fleet.md") as step:
        sized = step("1. Size it")
        rates = dict(re.findall(r"^([\w-]+) +none +([\d.]+)%", sized, re.M))
        assert float(rates["round-robin"]) < float(rates["session"]) == 77.8  # 28 blocks of 36
        assert re.search(r"^round-robin +10 GB +77.8%", sized, re.M) and "GB read" in sized
        step("2. Give every node the store")
        wait_for_store(node)
        assert sources(step("3. Move a conversation")) == [{"computed": 1000}]
    wait_for_writes(node)
    # Another node is a server with another disk, beside an engine with nothing on its device.
    node.stop("kvtier serve")
    node.run("rm -r /mnt/nvme/kv")
    _, server, move, *_ = blocks_of(DOCS / "guides/fleet.md")
    node.run(server.script)
    wait_for_store(node)
    assert sources(node.run(move.script)) == [{"remote": WHOLE_CHUNKS, "computed": 232}]


def test_troubleshooting(node):
    node.run(SERVER)
    wait_for_engines(node)
    ask(node, tokens := prompt(1025))
    wait_for_writes(node)
    ask(node, tokens[:300] + prompt(468), "edited")
    with node.following("troubleshooting.md") as step:
        assert " ready " in step("1. See whether the engine uses the cache")
        assert '{reason="prompt differs"} 512.0' in step("2. Find the largest reason")
        explained = step("3. Ask about a request that should have hit")
        assert "after token 256." in explained
        assert re.search(r"^kvtier_tier_up\{.*disk.*\} 1", step("An alert fires"), re.M)
        step("KVTierTierFull")
        assert status(node)["tiers"]["disk"]["capacity_bytes"] == 400 * 10**6


def test_upgrade(node):
    node.run(SERVER)
    wait_for_engines(node)
    ask(node, prompt(300), cache_salt="a tenant")
    with node.following("upgrade.md") as step:
        step("1. Note what runs")
        assert "disk_size" in json.loads((node.folder / "before.json").read_text())["settings"]
        wait_for_writes(node)
        node.stop("kvtier serve")
        step("3. Restart the server")
        wait_for_engines(node)  # with an empty device, it is as good as restarted
        assert sources(step("5. Check it")) == [{"disk": WHOLE_CHUNKS, "computed": 232}]
        node.stop("kvtier serve")
        files = set(node.folder.glob("nvme/kv/kvtier/v1/*/*"))
        step("Rolling back")
        assert (len(files), sum(file.exists() for file in files)) == (4, 3)
    node.run(SERVER)


def test_prefill_decode(folder, model):
    with open_shell(folder / "pd", model) as shell, shell.following("prefill-decode.md") as step:
        assert "cannot share" not in step("1. Start the server and both engines")
        wait_for_engines(shell, 2)
        step("2. Start the router")
        explained = step("3. Follow a request")
        assert sources(explained) == [{"computed": 1000}, {"handoff": 999, "computed": 1}]
