"""Asks real vLLM engines, and builds the tiny models that they serve."""

import json
import os
import random
import urllib.request
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import pytest

from kvtier.tools.harness.processes import wait_until

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Steps end where chunks do, so a recompute adds up its numbers in the same order as a hit.
FLAGS = ("--max-model-len", "2048", "--max-num-batched-tokens", "256", "--max-num-seqs", "8")
TINY_FLAGS = (*FLAGS, "--kv-cache-memory-bytes", "50000000")
# A tiny model computes so fast that one slow read would rightly make it decline a disk hit.
TINY_SPEED = 10
PREFILL = {"do_remote_decode": True, "do_remote_prefill": False}
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_SMOLLM_FILES = ("config.json", "generation_config.json", "model.safetensors")
_SMOLLM_FILES += ("tokenizer.json", "tokenizer_config.json")
_prompts_made = Counter()


def prompt(tokens=520):
    """New at each call, and the same whichever other tests have run."""
    test = os.environ.get("PYTEST_CURRENT_TEST")
    _prompts_made[test] += 1
    return random.Random(f"{test} {_prompts_made[test]}").choices(range(20, 250), k=tokens)


@dataclass
class Reply:
    id: str
    text: str
    logprobs: list
    cached: int
    params: dict | None

    @property
    def tokens(self):
        """Of a tiny model."""
        return [int(word.removeprefix("w")) for word in self.text.split()]

    def agrees_with(self, other):
        """Corrupt KV often leaves the text as it was, but not these numbers."""
        return self.text == other.text and self.logprobs == pytest.approx(other.logprobs, abs=1e-3)


def post(url, body, headers=None):
    headers = {"Content-Type": "application/json", **(headers or {})}
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    with _OPENER.open(request, timeout=300) as response:
        return response.read()


def ask(front, tokens, headers=None, **extra):
    body = {"prompt": tokens, "max_tokens": 4, "temperature": 0, "logprobs": 3, "ignore_eos": True}
    model = {"model": front.model} if hasattr(front, "model") else {}
    reply = json.loads(post(f"{front.url}/v1/completions", model | body | extra, headers))
    (choice,) = reply["choices"]
    logprobs = [p for top in choice["logprobs"]["top_logprobs"] for p in sorted(top.values())]
    cached = (reply["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    return Reply(reply["id"], choice["text"], logprobs, cached, reply.get("kv_transfer_params"))


def recomputed(engine, tokens, **extra):
    reply = ask(engine, tokens, cache_salt=uuid.uuid4().hex, **extra)
    assert reply.cached == 0
    return reply


def stories(server, reply):
    def counted():
        found[:] = json.loads(server.call(f"/requests/{reply.id}"))["engines"]
        return all(story["tokens"] for story in found)

    found = []
    wait_until(counted, "the request to be counted", 10)
    return found


def sources(server, reply):
    return stories(server, reply)[-1]["tokens"]


def settle(server, *engines):
    """Leaves KV only in the cache, and checks that the server holds nothing for any request."""
    for engine in engines:
        engine.reset_device_cache()

    def idle():
        status = server.status()
        writes = any(tier.get("pending_writes") for tier in status["tiers"].values())
        return not (status["tickets"] or status["pins"] or writes)

    wait_until(idle, "the server to be idle", 30)


def check_tiers(server, engine, tokens, hit, expected, **extra):
    """RAM and then disk give a hit of this length, and the expected output."""
    for tier in ("ram", "disk"):
        settle(server, engine)
        if tier == "disk":
            server.clear("ram")
        warm = ask(engine, tokens, **extra)
        assert sources(server, warm) == {tier: hit, "computed": len(tokens) - hit}
        assert warm.agrees_with(expected)


def check_restores(server, engine, length=520, **extra):
    """From RAM, from disk and through a hand-off, the output is that of a recompute."""
    tokens = prompt(length)
    cold = ask(engine, tokens, **extra)
    assert sources(server, cold) == {"computed": length}
    other = ask(engine, [*prompt(length - 20), *tokens[-20:]], **extra)
    assert not other.agrees_with(cold), "this model would not notice wrong KV"
    check_tiers(server, engine, tokens, length // 256 * 256, cold, **extra)
    tokens = prompt(length)
    first = ask(engine, tokens, **extra | {"max_tokens": 1, "kv_transfer_params": PREFILL})
    settle(server, engine)
    second = ask(engine, tokens, kv_transfer_params=first.params, **extra)
    assert sources(server, second) == {"handoff": length - 1, "computed": 1}
    assert second.agrees_with(recomputed(engine, tokens, **extra))


def decoded(server, engine, length, generated=1):
    """A prompt whose last tokens the engine generated, and how the engine went on from there.

    It is the reference where the CPU's prefill and decode kernels disagree.
    """
    tokens = prompt(length)
    reply = ask(engine, tokens, max_tokens=generated + 4)
    tokens += reply.tokens[:generated]
    settle(server, engine)
    reply.text = " " + " ".join(reply.text.split()[generated:])
    reply.logprobs = reply.logprobs[3 * generated :]
    return tokens, reply


def check_handoff_against_decoding(server, engine):
    tokens, expected = decoded(server, engine, 519)
    server.clear()
    params = ask(engine, tokens, max_tokens=1, kv_transfer_params=PREFILL).params
    settle(server, engine)
    handed = ask(engine, tokens, kv_transfer_params=params)
    assert sources(server, handed) == {"handoff": 519, "computed": 1}
    assert handed.agrees_with(expected)


def download_smollm():
    """File by file: vLLM first lists the commit's files, which a mirror of the Hub may not do."""
    from huggingface_hub import HfApi, constants

    if constants.HF_HUB_OFFLINE:  # scripts/pytest.sh has done it
        return
    hub = HfApi()
    revision = hub.resolve_revision(SMOLLM)
    for name in _SMOLLM_FILES:
        hub.hf_hub_download(SMOLLM, name, revision=revision)


def tiny_model(folder, kind="llama", seed=0, **settings):
    """Random weights, and large ones: with vLLM's dummy weights the output barely depends on KV."""
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 64}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 256}
    sizes |= {"max_position_embeddings": 4096, "initializer_range": 0.1}
    sizes |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    config = {name: value for name, value in (sizes | settings).items() if value is not None}
    torch.manual_seed(seed)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **config)).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(256)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return folder


def check_fan_out(server, engine):
    """Branches of one prefix share a load, and each gives the output of a recompute."""
    trunk = prompt()
    ask(engine, trunk)
    settle(server, engine)
    before = server.metrics().total("kvtier_prompt_tokens_total", source="ram")
    branches = [trunk + prompt(10) for _ in range(3)]
    with ThreadPoolExecutor() as threads:
        replies = list(threads.map(partial(ask, engine), branches))
    settle(server, engine)
    assert server.metrics().total("kvtier_prompt_tokens_total", source="ram") - before == 512
    assert [reply.cached for reply in replies] == [512] * 3
    for tokens, reply in zip(branches, replies, strict=True):
        assert reply.agrees_with(recomputed(engine, tokens))
