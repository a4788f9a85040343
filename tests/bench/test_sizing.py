"""The sizing on seeded random engines, from a CPU to eight GPUs."""

import random
from collections import Counter
from dataclasses import asdict

import pytest

from kvtier.errors import UserError
from kvtier.tools.bench.conversation import QUESTION_TOKENS
from kvtier.tools.bench.facts import Pace, Shape
from kvtier.tools.bench.options import Backlog, FanOut, MultiRound, NoReuse, SlowDisk, Tiers
from kvtier.tools.bench.own import sizing
from kvtier.tools.bench.workloads import backlog
from kvtier.tools.bench.workloads.multi_round import schedules

SHAPE, PACE = Shape(32_768, 400_000), Pace(20_000, 0.01, 1)


def engines():
    for seed in range(150):
        rng = random.Random(seed)
        rank_tokens = int(10 ** rng.uniform(3.9, 6.2))
        shape = Shape(
            min(2 ** rng.randint(11, 20), rank_tokens), rank_tokens, rng.choice([1, 2, 8])
        )
        pace = Pace(10 ** rng.uniform(2, 5), rng.uniform(0.002, 0.1), rng.choice([1, 1, 1.01, 1.6]))
        yield rng, shape, pace


def longest(workload, pace):
    words = workload.shared_system_prompt + workload.user_history_prompt
    words += workload.num_rounds * (QUESTION_TOKENS + workload.answer_len)
    return words * pace.tokens_per_word


def test_conversations_fit_the_model_and_overflow_the_device():
    for _, shape, pace in engines():
        sized = sizing.multi_round(MultiRound(), set(), shape, pace)
        workload = sized.workload
        assert longest(workload, pace) < min(shape.max_tokens, shape.rank_tokens / 3)
        histories = int(workload.num_users) * workload.user_history_prompt * pace.tokens_per_word
        assert 1.8 < histories / shape.device_tokens < 2.5
        assert not sized.notes


def test_an_engine_without_a_cache_keeps_up_and_everyone_is_measured_about_twice():
    for _, shape, pace in engines():
        workload = sizing.multi_round(MultiRound(), set(), shape, pace).workload
        [schedule] = schedules(workload)
        sent = [
            (first + turn * schedule.gap, turn)
            for first, turns in schedule.arrivals()
            for turn in range(turns)
            if first + turn * schedule.gap < workload.time
        ]
        prompt = workload.shared_system_prompt + workload.user_history_prompt
        busy = len(sent) * pace.seconds(prompt, workload.answer_len) / shape.ranks
        assert 0.4 < busy / workload.time < 0.8
        measured = sum(turn > 0 and time >= schedule.warmup for time, turn in sent)
        assert 1.6 < measured / schedule.users < 2.7
        # Only a user who leaves and the one who joins speak together.
        assert max(Counter(round(time, 6) for time, _ in sent).values()) <= 2


def test_what_was_given_is_kept_or_refused_by_name():
    outcomes = Counter()
    for rng, shape, pace in engines():
        options = {"num_users": "3,5", "num_rounds": rng.randint(2, 40), "qps": "2", "time": 1e6}
        options |= {"shared_system_prompt": rng.randrange(3000), "answer_len": rng.randint(1, 400)}
        options |= {"user_history_prompt": rng.randrange(30_000), "warmup": 7}
        given = dict(rng.sample(sorted(options.items()), rng.randrange(len(options))))
        try:
            workload = sizing.multi_round(MultiRound(**given), set(given), shape, pace).workload
        except UserError as error:
            assert any(f" {sizing.flag_name(name)}" in str(error) for name in given)
            outcomes["refused"] += 1
        else:
            assert given.items() <= asdict(workload).items()
            assert longest(workload, pace) < shape.max_tokens
            assert schedules(workload)
            outcomes["kept"] += 1
    assert min(outcomes["refused"], outcomes["kept"]) > 10


def test_the_other_workloads_fit():
    for _, shape, pace in engines():
        plain = sizing.no_reuse(NoReuse(), set(), shape, pace).workload
        tokens = plain.prompt_tokens * pace.tokens_per_word + plain.answer_len
        assert plain.concurrency * tokens <= shape.device_tokens
        assert plain.prompts * plain.repeats * tokens >= 2 * shape.device_tokens
        requests = backlog.size(Backlog(), set(), shape, pace).workload.requests()
        assert sum(0 < stored < tokens for _, tokens, stored in requests) >= 3
        branching = sizing.fan_out(8, FanOut(), set(), shape, pace).workload
        for words in (
            branching.prompt_tokens + branching.branch_tokens + branching.answer_len,
            plain.prompt_tokens + plain.answer_len,
            max(tokens for _, tokens, _ in requests),
            sizing.slow_disk(SlowDisk(), set(), shape, pace).workload.prompt_tokens,
            sizing.tiers(Tiers(), set(), shape, pace).workload.prompt_tokens,
        ):
            assert 256 < words * pace.tokens_per_word < shape.max_tokens


@pytest.mark.parametrize(
    ("given", "note"), [({"num_users": "4"}, "do not overflow"), ({"qps": "9"}, "in a queue")]
)
def test_a_choice_that_skews_the_gain_is_noted(given, note):
    [text] = sizing.multi_round(MultiRound(**given), set(given), SHAPE, PACE).notes
    assert note in text


@pytest.mark.parametrize(
    ("size", "workload", "given", "shape", "advice"),
    [
        (sizing.multi_round, MultiRound(time=5), {"time"}, SHAPE, "raise --time"),
        (sizing.multi_round, MultiRound(), set(), Shape(512, 9000), ": raise --max-model-len"),
        (backlog.size, Backlog(), set(), Shape(512, 9000), ": raise --max-model-len"),
        (sizing.no_reuse, NoReuse(40_000), {"prompt_tokens"}, SHAPE, "lower --prompt-tokens"),
        (sizing.slow_disk, SlowDisk(40_000), {"prompt_tokens"}, SHAPE, "lower --prompt-tokens"),
        (sizing.tiers, Tiers(), {"prompt_tokens"}, Shape(2048, 9000), "lower --prompt-tokens"),
    ],
)
def test_what_cannot_work_names_the_fix(size, workload, given, shape, advice):
    with pytest.raises(UserError, match=advice):
        size(workload, given, shape, PACE)
