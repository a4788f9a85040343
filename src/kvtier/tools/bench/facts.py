"""What is known about a user's engine once it has run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Shape:
    """What the engine says of itself."""

    max_tokens: int  # in a request, with its answer
    rank_tokens: int  # in the device cache of one data-parallel rank
    ranks: int = 1
    shards: int = 1  # workers of one rank
    block_tokens: int = 16
    on_cpu: bool = False

    @property
    def device_tokens(self) -> int:
        return self.rank_tokens * self.ranks


@dataclass(frozen=True)
class Pace:
    """What one cold request took on one rank."""

    prefill_speed: float  # tokens/s
    step_seconds: float  # for each token of the answer
    tokens_per_word: float  # of `fresh_text`

    def seconds(self, words: float, answer_len: int = 1) -> float:
        return words * self.tokens_per_word / self.prefill_speed + answer_len * self.step_seconds
