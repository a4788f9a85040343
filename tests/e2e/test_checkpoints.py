"""Windows and recurrent state are stored only at checkpoints, and each of those gives a hit."""

import uuid

from tests.e2e.models import GPT_OSS, LLAMA4, QWEN
from tests.support.serving import (
    ask,
    check_handoff_against_decoding,
    check_restores,
    check_tiers,
    decoded,
    prompt,
    recomputed,
    settle,
    sources,
)


def check_fork(server, engine, reference):
    """The first request has no checkpoint where the others part from it. The second makes one."""
    system = prompt(1040)
    for _ in range(2):
        assert sources(server, ask(engine, system + prompt(560))) == {"computed": 1600}
        settle(server, engine)
    third = system + prompt(560)
    expected = reference(third)
    settle(server, engine)
    server.clear("ram")
    warm = ask(engine, third)
    assert sources(server, warm) == {"disk": 1024, "computed": 576}
    assert warm.agrees_with(expected)


def test_a_sliding_window_with_sinks(serve, server):
    with serve(GPT_OSS) as engine:
        check_restores(server, engine, 800)
        check_fork(server, engine, lambda tokens: recomputed(engine, tokens))

        tokens = prompt(800)
        ask(engine, tokens)
        edited = tokens[:600] + prompt(100)
        check_tiers(server, engine, edited, 512, recomputed(engine, edited))

        tokens = prompt(500)
        turn = tokens + ask(engine, tokens, max_tokens=300).tokens + prompt(40)
        check_tiers(server, engine, turn, 768, recomputed(engine, turn))


def test_chunked_local_attention(serve, server):
    """A hit at a multiple of 512 tokens needs no local KV, and any other does."""
    env = {"VLLM_ALLOW_CHUNKED_LOCAL_ATTN_WITH_HYBRID_KV_CACHE": "1"}
    with serve(LLAMA4, env=env) as engine:
        for length in (520, 1300):
            check_restores(server, engine, length)


def hit_on_device(engine, tokens, hit):
    """In bfloat16 vLLM's own prefix hit rounds unlike its first pass, so that is the reference."""
    salt = uuid.uuid4().hex
    ask(engine, [*tokens[:hit], 3], cache_salt=salt)
    reply = ask(engine, tokens, cache_salt=salt)
    assert reply.cached == hit
    return reply


def test_recurrent_state_with_hashes_finer_than_blocks(serve, server):
    flags = ["--dtype", "bfloat16", "--enable-prefix-caching", "--prefix-match-unit", "16"]
    # On a CPU with AVX-512 BF16, vLLM would widen the state, and its blocks beyond 256 tokens.
    flags += ["--mamba-ssm-cache-dtype", "bfloat16"]
    with serve(QWEN, *flags) as engine:
        for length in (520, 600):  # vLLM's own last state is at 512, and then within a block
            tokens = prompt(length)
            assert ask(engine, tokens).cached == 0
            expected = hit_on_device(engine, tokens, 512)
            other = ask(engine, [*prompt(512), *tokens[512:]])
            assert not other.agrees_with(expected), "this model would not notice wrong KV"
            check_tiers(server, engine, tokens, 512, expected)

        turn, expected = decoded(server, engine, 490, generated=23)
        check_tiers(server, engine, turn, 512, expected)
        check_fork(server, engine, lambda tokens: hit_on_device(engine, tokens, 1024))
        check_handoff_against_decoding(server, engine)
