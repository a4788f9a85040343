"""Learns when requests return from their traits: proportional hazards, fitted online."""

from collections import deque
from collections.abc import Iterable
from weakref import WeakValueDictionary

from kvtier.core.eviction import traits
from kvtier.core.eviction.base import Visit
from kvtier.core.eviction.curve import Curve, Factor, chance, stage_and_part, stage_of
from kvtier.core.eviction.outlook import Outlook, hazards_with
from kvtier.core.eviction.runs import Runs
from kvtier.core.eviction.traits import Past, Trait
from kvtier.protocol import Stop

_EAGER_VISITS = 256  # until then more is refitted, so that a cold server learns at once
_EAGER_REFITS = 4
_REFIT_EVERY = 8
_STALE_VISITS = 256  # or a sixteenth of all so far, if that is fewer
_REFRESHES = 4  # of stale outlooks, between one visit and the next


class KnownVisit(Visit, eq=False, gc=False):
    outlook: Outlook  # with factors for the prompt, the ending and the gaps, in that order
    prompt_factors: int
    gap_factors: int
    ran: float | None = None  # seconds, once it has ended


class Model:
    """Each factor learns only what those before it leave unexplained, so nothing counts twice."""

    def __init__(self) -> None:
        self.pooled = Curve()
        self._runs = Runs()
        self._factors: dict[Trait, Factor] = {}
        self._refits: deque[Factor] = deque()
        self._outlooks: WeakValueDictionary[tuple[Factor, ...], Outlook] = WeakValueDictionary()
        self._visits = 0
        self._refreshes = 0
        self._stale_before = 0
        self._of_any_visit = self._outlook(())

    # Requests.

    def begin(self, past: Past, chunks: int, new_chunks: int, now: float) -> KnownVisit:
        prompt = self._factors_of(traits.of_prompt(past, chunks, new_chunks))
        gaps = self._factors_of(traits.of_gaps(past))
        self._refit()
        self._runs.enter(0)
        return KnownVisit(now, self._outlook(prompt + gaps), len(prompt), len(gaps))

    def end(self, visit: KnownVisit, output_tokens: int, stop: Stop, now: float) -> None:
        if visit.ran is not None:
            return
        visit.ran = now - visit.time
        self._runs.end(stage_of(visit.ran))
        factors, at = visit.outlook.factors, visit.prompt_factors
        ending = self._factors_of(traits.of_ending(output_tokens, stop))
        visit.outlook = self._outlook(factors[:at] + ending + factors[at:])

    def forget(self, visit: KnownVisit) -> None:
        """Its chunks may stay for long, so it takes an outlook that many share."""
        visit.outlook = self._outlook(visit.outlook.factors[: visit.prompt_factors])
        visit.gap_factors = 0

    # Evidence.

    def pass_on(self, visit: KnownVisit, stage: int, share: float) -> None:
        self.pooled.pass_on(stage, share)
        if visit.ran is None:
            self._runs.enter(stage + 1)
        for factor in visit.outlook.factors:
            factor.reached[stage] += share
            share *= factor.ratio[stage]

    def count_reuse(self, visit: KnownVisit, stage: int, share: float) -> None:
        self.pooled.count_reuse(stage, share)
        weight = share
        for factor in visit.outlook.factors:
            factor.reused[stage] += share
            factor.reached[stage] += weight
            weight *= factor.ratio[stage]

    # Forecasts.

    def density(self, visit: Visit, now: float) -> float:
        outlook, age = self._outlook_of(visit), now - visit.time
        density = outlook.density_at(age)
        if isinstance(visit, KnownVisit) and visit.ran is None:
            # No next turn is overdue while this one runs, so it is as good as new.
            return max(density, self._runs.chance(stage_of(age)) * outlook.density[0])
        return density

    def worth(self, visit: Visit, now: float) -> float:
        outlook, age = self._outlook_of(visit), now - visit.time
        worth = outlook.chance_after(age)
        if isinstance(visit, KnownVisit) and visit.ran is None:
            return max(worth, self._runs.chance(stage_of(age)) * outlook.chance_after(0))
        return worth

    def is_due(self, visit: KnownVisit, stage: int) -> bool:
        """A rhythm must be proven for the visit's own traits, or for all traffic."""
        own = self._outlook_of(visit)
        if not own.is_due(stage):
            return False
        pooled = self._fresh(self._of_any_visit)
        return own.is_proven(stage) or (pooled.is_due(stage) and pooled.is_proven(stage))

    def lateness(self, visit: KnownVisit, now: float) -> float:
        """The share of turns like this one that return sooner, whatever their earlier gaps."""
        factors = visit.outlook.factors
        hazards = hazards_with(self.pooled, factors[: len(factors) - visit.gap_factors])
        stage, part = stage_and_part(now - visit.time)
        hazards[stage] *= min(max(part, 0), 1)
        return chance(hazards[stage_of(visit.ran or 0) : stage + 1])

    def _outlook_of(self, visit: Visit) -> Outlook:
        return self._fresh(visit.outlook if isinstance(visit, KnownVisit) else self._of_any_visit)

    def _fresh(self, outlook: Outlook) -> Outlook:
        """Those that are asked for are refitted, but no request pays for many."""
        if self._refreshes and outlook.fitted < self._stale_before:
            self._refreshes -= 1
            outlook.refit(self._visits)
        return outlook

    def _factors_of(self, facts: Iterable[Trait]) -> tuple[Factor, ...]:
        return tuple([self._factors.get(trait) or self._new_factor(trait) for trait in facts])

    def _new_factor(self, trait: Trait) -> Factor:
        factor = self._factors[trait] = Factor()
        self._refits.append(factor)
        return factor

    def _outlook(self, factors: tuple[Factor, ...]) -> Outlook:
        outlook = self._outlooks.get(factors)
        if outlook is None:
            outlook = self._outlooks[factors] = Outlook(self.pooled, factors, self._visits)
        return outlook

    def _refit(self) -> None:
        """Factors take turns, so that no request pays for all of them."""
        self._visits += 1
        self._stale_before = self._visits - min(self._visits // 16, _STALE_VISITS)
        self._refreshes = _REFRESHES
        eager = self._visits <= _EAGER_VISITS
        if eager or self._visits % _REFIT_EVERY == 0:
            self.pooled.refit()
        for _ in range(_EAGER_REFITS if eager else 1):
            self._refits[0].refit(self.pooled.hazard)
            self._refits.rotate()
