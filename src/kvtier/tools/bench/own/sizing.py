"""Fits each workload to an engine. Pure: the same engine and options give the same sizes.

`given` names the options that the user set, which are kept. Lengths are in words of `fresh_text`,
each one token in most tokenizers.
"""

import math
from collections.abc import Set
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

from kvtier.errors import UserError
from kvtier.tools.bench import CHUNK_TOKENS
from kvtier.tools.bench.conversation import QUESTION_TOKENS
from kvtier.tools.bench.facts import Pace, Shape
from kvtier.tools.bench.options import (
    FanOut,
    MultiRound,
    NoReuse,
    SlowDisk,
    Tiers,
    positive_numbers,
)

W = TypeVar("W")
_OVERFLOW = 2  # times the device's tokens
_PER_DEVICE = 4  # requests that a rank's device holds at least
_LONGEST = 24_000  # tokens: about the paced workload's conversations
_MARGIN = 0.95  # of the model's length: an answer may come back as more tokens than it was
_LOAD = 0.7  # of what the engine serves one request at a time, with nothing cached
_MEASURED_ROUNDS = 2
MORE_ROOM = "raise --max-model-len (SGLang's --context-length) or the device's size"


@dataclass(frozen=True)
class Sized(Generic[W]):
    workload: W
    seconds: float  # that one system is expected to take
    notes: list[str] = field(default_factory=list)


def room(shape: Shape, longest: int = _LONGEST) -> int:
    """Tokens in a request that fits the model, and of which several fit the device."""
    return min(longest, int(_MARGIN * shape.max_tokens), _rounded(shape.rank_tokens / _PER_DEVICE))


def multi_round(asked: MultiRound, given: Set[str], shape: Shape, pace: Pace) -> Sized[MultiRound]:
    sized = _conversations(asked, given, shape, pace)
    own_tokens = pace.tokens_per_word * (sized.user_history_prompt + QUESTION_TOKENS)
    users = math.ceil(_OVERFLOW * shape.device_tokens / own_tokens)
    while math.gcd(users, sized.num_rounds - 1) > 1:
        users += 1  # or the schedule has several users speak at the same moment
    sustained = _sustained_qps(sized, shape, pace)
    sized = _fill(sized, given, num_users=str(users), qps=f"{_LOAD * sustained:.2g}")

    counts = positive_numbers(sized.num_users, "--num-users")
    rates = positive_numbers(sized.qps, "--qps")
    gap = max(count / rate for count, rate in zip(counts, rates * len(counts), strict=False))
    sized = _timed(sized, given, gap)
    notes = overflow_note(min(counts) * own_tokens, shape, "--num-users")
    if max(rates) > sustained:
        notes.append(
            f"With nothing cached the engine may sustain as few as {sustained:.2g} requests/s, "
            "which --qps exceeds, so the gain may include time in a queue"
        )
    return Sized(sized, sized.time * len(counts), notes)


def _conversations(asked: MultiRound, given: Set[str], shape: Shape, pace: Pace) -> MultiRound:
    words = int(room(shape) / pace.tokens_per_word)
    sized = _fill(
        asked,
        given,
        shared_system_prompt=min(asked.shared_system_prompt, words // 20),
        answer_len=min(asked.answer_len, max(1, words // 100)),
    )
    rest = sized.shared_system_prompt + sized.num_rounds * (QUESTION_TOKENS + sized.answer_len)
    # Long answers that the user asked for may outgrow the room, but not the model.
    most = int(_MARGIN * limit(shape) / pace.tokens_per_word) - rest
    history = min(asked.user_history_prompt, max(words - rest, words // 2), most)
    sized = _fill(sized, given, user_history_prompt=max(CHUNK_TOKENS, history))
    flags = {"user_history_prompt", "shared_system_prompt", "num_rounds", "answer_len"}
    _check_fits((rest + sized.user_history_prompt) * pace.tokens_per_word, shape, flags & given)
    return sized


def _sustained_qps(workload: MultiRound, shape: Shape, pace: Pace) -> float:
    turn = QUESTION_TOKENS + workload.answer_len
    words = workload.shared_system_prompt + workload.user_history_prompt
    words += turn * min(workload.num_rounds, 1 + _MEASURED_ROUNDS)
    # A new user's first request comes on top of --qps.
    returning = (workload.num_rounds - 1) / workload.num_rounds
    return returning * shape.ranks / pace.seconds(words, workload.answer_len)


def _timed(workload: MultiRound, given: Set[str], gap: float) -> MultiRound:
    """One round, of `gap` seconds, fills the caches, and the next are measured."""
    if "time" not in given:
        warmup = math.ceil(gap) if workload.warmup is None else workload.warmup
        return replace(workload, warmup=warmup, time=math.ceil(warmup + _MEASURED_ROUNDS * gap))
    if workload.time <= gap:
        raise UserError(
            f"users return only every {gap:.3g} s, so nothing would be measured: "
            "raise --time above that, or leave it out"
        )
    return _fill(workload, given, warmup=round(min(gap, workload.time / 2), 2))


def no_reuse(asked: NoReuse, given: Set[str], shape: Shape, pace: Pace) -> Sized[NoReuse]:
    words = _prompt_words(asked.prompt_tokens, asked.answer_len, shape, pace)
    sized = _fill(asked, given, prompt_tokens=words)
    tokens = sized.prompt_tokens * pace.tokens_per_word + sized.answer_len
    _check_fits(tokens, shape, {"prompt_tokens", "answer_len"} & given)
    on_a_rank = min(asked.concurrency, int(shape.rank_tokens / tokens))
    sized = _fill(sized, given, concurrency=on_a_rank * shape.ranks)
    prompts = math.ceil(_OVERFLOW * shape.device_tokens / tokens / sized.repeats)
    sized = _fill(sized, given, prompts=max(prompts, sized.concurrency))
    requests = sized.prompts * sized.repeats
    seconds = requests * pace.seconds(sized.prompt_tokens, sized.answer_len) / shape.ranks
    seconds += sized.prompts // 2 * pace.seconds(sized.prompt_tokens)
    return Sized(sized, seconds, overflow_note(requests * tokens, shape, "--prompts"))


def fan_out(cases: int, asked: FanOut, given: Set[str], shape: Shape, pace: Pace) -> Sized[FanOut]:
    words = _prompt_words(asked.prompt_tokens + asked.branch_tokens, asked.answer_len, shape, pace)
    sized = _fill(asked, given, branch_tokens=min(asked.branch_tokens, words // 40))
    sized = _fill(sized, given, prompt_tokens=max(CHUNK_TOKENS, words - sized.branch_tokens))
    words = sized.prompt_tokens + sized.branch_tokens
    flags = {"prompt_tokens", "branch_tokens", "answer_len"} & given
    _check_fits(words * pace.tokens_per_word + sized.answer_len, shape, flags)
    # Each repeat waits about two seconds for stores and counters.
    return Sized(sized, cases * sized.repeats * (pace.seconds(words, sized.answer_len) + 2))


def slow_disk(asked: SlowDisk, given: Set[str], shape: Shape, pace: Pace) -> Sized[SlowDisk]:
    sized = _fill(asked, given, prompt_tokens=_prompt_words(asked.prompt_tokens, 1, shape, pace))
    _check_fits(sized.prompt_tokens * pace.tokens_per_word + 1, shape, {"prompt_tokens"} & given)
    return Sized(sized, 2 * sized.repeats * pace.seconds(sized.prompt_tokens))


def tiers(asked: Tiers, given: Set[str], shape: Shape, pace: Pace) -> Sized[Tiers]:
    chunks = (_prompt_words(asked.prompt_tokens, 1, shape, pace) - 1) // CHUNK_TOKENS
    # The last token is always computed, so one past whole chunks leaves the least to compute.
    sized = _fill(asked, given, prompt_tokens=chunks * CHUNK_TOKENS + 1)
    _check_fits(sized.prompt_tokens * pace.tokens_per_word + 1, shape, {"prompt_tokens"} & given)
    # Each of three cases waits about two seconds for stores and counters.
    return Sized(sized, pace.seconds(sized.prompt_tokens) + 6 * sized.repeats)


def _prompt_words(most: int, answer_len: int, shape: Shape, pace: Pace) -> int:
    words = int((room(shape) - answer_len) / pace.tokens_per_word)
    return max(CHUNK_TOKENS + 1, min(most, words))


def _fill(workload: W, given: Set[str], **values: Any) -> W:
    chosen = {name: value for name, value in values.items() if name not in given}
    return replace(workload, **chosen)  # type: ignore[type-var]


def limit(shape: Shape) -> int:
    return min(shape.max_tokens, shape.rank_tokens)


def _check_fits(tokens: float, shape: Shape, given: Set[str]) -> None:
    """Two tokens are left for those that a tokenizer adds."""
    if tokens + 2 > limit(shape):
        flags = " or ".join(sorted(flag_name(name) for name in given))
        raise UserError(
            f"a request would have {tokens + 2:,.0f} tokens, but the engine takes "
            f"{limit(shape):,}: {f'lower {flags}, or ' if flags else ''}{MORE_ROOM}"
        )


def overflow_note(tokens: float, shape: Shape, flag: str) -> list[str]:
    if tokens > shape.device_tokens:
        return []
    return [
        f"The workload's {tokens:,.0f} tokens do not overflow the device's "
        f"{shape.device_tokens:,}, so a cache has little to add: raise {flag} or lower --device"
    ]


def flag_name(option: str) -> str:
    return "--" + option.replace("_", "-")


def _rounded(number: float) -> int:
    """Down to two digits, as a device's size varies a little from start to start."""
    step = 10 ** max(0, len(str(int(number))) - 2)
    return int(number // step * step)
