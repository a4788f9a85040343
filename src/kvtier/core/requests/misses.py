"""Why the tokens that a request computes were not reused."""

from dataclasses import dataclass

from kvtier.core.index.listener import Reason
from kvtier.core.requests.match import PrefixMatch
from kvtier.core.stats.stats import Stats
from kvtier.protocol import Lookup


@dataclass
class Misses:
    hit_tokens: int = 0
    within_hit: Reason = Reason.LATE  # why a hit was not used after all
    beyond_hit: Reason = Reason.NEVER_STORED
    beyond_until: int | None = None  # the token after which nothing was ever stored, if known

    def explain(self, lookup: Lookup, match: PrefixMatch, is_late: bool, stats: Stats) -> None:
        self.hit_tokens = match.tokens(match.hit) if match.hit > match.start else 0
        self.beyond_hit, self.beyond_until = _why_no_more(lookup, match, is_late, stats), None
        if self.beyond_hit is Reason.NO_CHECKPOINT:
            self.beyond_until = match.tokens(match.shared)

    def count(self, total: int, computed: int, declined: int) -> list[tuple[Reason, int]]:
        """The computed tokens of a prompt of `total`, by reason."""
        unused = max(0, min(self.hit_tokens, total - 1) - (total - computed))
        declined = min(declined, computed)
        failed = max(0, unused - declined)
        missed, unshared = computed - declined - failed, 0
        if self.beyond_until is not None:
            unshared = min(missed, max(0, total - self.beyond_until))
        counts = [
            (Reason.CHEAPER, declined),
            (self.within_hit, failed),
            (self.beyond_hit, missed - unshared),
            (Reason.NEVER_STORED, unshared),
        ]
        return [(reason, count) for reason, count in counts if count]


def _why_no_more(lookup: Lookup, match: PrefixMatch, is_late: bool, stats: Stats) -> Reason:
    if lookup.bypass:
        return Reason(lookup.bypass)
    if match.hit >= match.limit:
        return Reason.PARTIAL if match.hit or not lookup.prefix_hashes else Reason.NEVER_STORED
    shared = min(match.shared, match.limit) if match.shape.windows else 0
    lacks_windows = shared > match.hit
    if reason := stats.why_gone(lookup.prefix_hashes[shared - 1 if lacks_windows else match.hit]):
        return reason
    if is_late:
        return Reason.LATE
    if lacks_windows:
        return Reason.NO_CHECKPOINT
    if lookup.tail_end and match.hit == len(match.positions) - 1:
        return Reason.PARTIAL
    return Reason.DIVERGED if match.parts_from_another() else Reason.NEVER_STORED
