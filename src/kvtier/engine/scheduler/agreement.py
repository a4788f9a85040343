"""One result from those of all machines. A hit counts only if every one has its part."""

from collections.abc import Sequence

from kvtier.protocol import LookupResult, Wait


def agreed(results: Sequence[LookupResult]) -> LookupResult:
    # With windows, a machine may have a longer hit and yet lack a shorter one.
    ends = set.intersection(*map(_ends, results))
    hit = max(ends, default=0)
    least_ready = min(each.ready for each in results)
    ready = max((end for end in ends if end <= least_ready), default=0)
    estimated = {wait.hit for each in results for wait in each.waits}
    options = (estimated & ends) | {hit}
    return LookupResult(
        results[0].ticket,
        results[0].attempt,
        hit,
        ready,
        floor=max(each.floor for each in results),
        stored=min(each.stored for each in results),
        waits=[_longest_wait(results, end) for end in sorted(options) if end > ready],
        tiers=bytes(map(max, *(each.tiers[:hit] for each in results))),
        shared=max(each.shared for each in results),
    )


def _ends(result: LookupResult) -> set[int]:
    return set(range(result.hit + 1) if result.ends is None else result.ends)


def _longest_wait(results: Sequence[LookupResult], hit: int) -> Wait:
    """The machines read at the same time. Each is taken at its nearest estimate above."""
    waits = [Wait(hit, 0.0, 0.0)]
    for each in results:
        if each.ready < hit:
            waits += [wait for wait in each.waits if wait.hit >= hit][:1]
    longest = max(waits, key=lambda wait: wait.queued + wait.reading)
    return Wait(hit, longest.queued, longest.reading)
