from kvtier.tools.bench.gain import sentences
from kvtier.tools.bench.results import Request, Results, Run, summarise


def results(*runs):
    return Results("backlog", False, {}, runs=list(runs))


def timed(system, seconds, case="case"):
    return Run(system, case, summarise("time", [seconds]))


def test_the_gain_is_against_no_cache_and_each_peers_best():
    times = {"no-cache": 20, "kvtier": 2, "lmcache-default": 8, "lmcache-eager": 3}
    runs = [timed(*each) for each in (times | {"vllm-offloading": 1}).items()]
    assert sentences(results(*runs)) == [
        "kvtier is 10 times faster than no cache (20 s) "
        "and 1.5 times faster than LMCache (3 s, its best, as lmcache-eager) "
        "and 2 times slower than vLLM's offloading (1 s). Its time is 2 s (case)"
    ]


def test_less_throughput_is_a_loss_and_failures_are_told():
    runs = [
        Run(system, "case", summarise("speed", [speed], unit="tokens/s", better="higher"))
        for system, speed in {"no-cache": 110, "lmcache-eager": 101, "kvtier": 100}.items()
    ]
    runs[-1].requests = [Request(0), Request(1, error="no")]
    [sentence] = sentences(results(*runs))
    assert "1.1 times slower than no cache" in sentence and "level with LMCache" in sentence
    assert "1 of its 2 requests failed" in sentence


def test_a_gap_within_the_noise_is_no_gain():
    samples = {"kvtier": [1, 2, 3], "lmcache-eager": [1.5, 2.5, 3.5], "no-cache": [9, 10, 11]}
    [sentence] = sentences(results(*(Run(s, "", summarise("time", n)) for s, n in samples.items())))
    assert "5 times faster than no cache" in sentence and "within the noise of LMCache" in sentence


def test_a_tier_is_set_against_computing_and_comes_first():
    runs = [timed("no-cache", 9, "cold"), timed("kvtier", 9, "cold"), timed("kvtier", 1, "RAM")]
    ram, cold = sentences(results(*runs))
    assert ram.startswith("kvtier is 9 times faster than no cache") and "level" in cold


def test_one_system_alone_has_no_gain():
    assert sentences(results(timed("kvtier", 1)))[0].startswith("No gain was measured")
