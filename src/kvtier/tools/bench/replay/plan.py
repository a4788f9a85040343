"""What is sent of a trace and when, once the flags have cut and scaled it. Pure."""

import math
from collections.abc import Sequence

from kvtier.errors import UserError
from kvtier.tools.bench.options import Replay
from kvtier.tools.bench.replay.prompts import scaled
from kvtier.tools.bench.replay.turns import Turn, link
from kvtier.tools.simulate.trace import Request

_MOST_TOKENS = 2**24  # in a request: beyond any model, and still cheap to make


class Plan:
    """`turns` are measured. `earlier` are those before the window whose prefixes they reuse."""

    def __init__(self, trace: Sequence[Request], workload: Replay) -> None:
        self.workload, self._trace = workload, trace
        self._start = trace[0].time + workload.start
        end = self._start + (workload.time or math.inf)
        everything = link(trace)
        self._sessions = len({turn.session for turn in everything})
        # Linked again, as a prefix that only the other sessions had is new now.
        kept = link([t.request for t in everything if _is_kept(t.session, workload.sessions)])
        self.turns = [turn for turn in kept if self._start <= turn.request.time < end]
        if not self.turns:
            raise UserError(
                f"no request is left of the trace's {len(trace):,}, which span {self._span()}: "
                "lower --start, or raise --time or --sessions"
            )
        sources = {turn.source for turn in self.turns}
        self.earlier = [t for t in kept if t.request.time < self._start and t in sources]
        self._lengths = [self.prompt_tokens(turn) + 1 for turn in self.earlier]
        self._lengths += [self.prompt_tokens(t) + self.output_tokens(t) for t in self.turns]
        self.longest = max(self._lengths)
        self.check_fits(_MOST_TOKENS, "correct the trace")

    def due(self, turn: Turn) -> float:
        return (turn.request.time - self._start) / self.workload.speed

    def prompt_tokens(self, turn: Turn) -> int:
        return scaled(turn.request.prompt_tokens, self.workload.length_scale)

    def output_tokens(self, turn: Turn) -> int:
        return scaled(turn.request.output_tokens, self.workload.length_scale)

    def reusable_tokens(self, turn: Turn) -> int:
        shared = round(turn.shared_blocks * turn.request.block_tokens * self.workload.length_scale)
        return min(shared, self.prompt_tokens(turn) - 1)  # the last is always computed

    @property
    def seconds(self) -> float:
        return self.due(self.turns[-1])

    @property
    def distinct_tokens(self) -> int:
        """What a cache that lost nothing would hold at the end, with the answers."""
        earlier = link([turn.request for turn in self.earlier])
        new = sum(self.prompt_tokens(t) - self.reusable_tokens(t) for t in earlier + self.turns)
        return new + sum(map(self.output_tokens, self.turns))

    def check_fits(self, most: int, otherwise: str) -> None:
        if too_long := sum(length > most for length in self._lengths):
            fitting = 0.95 * self.workload.length_scale * most / self.longest  # rounded below
            raise UserError(
                f"{too_long:,} of the requests are longer than the engine's {most:,} tokens, "
                f"and the longest has {self.longest:,} with its answer: "
                f"use --length-scale {fitting:.2g}, or {otherwise}"
            )

    def notes(self) -> list[str]:
        """What is sent, and every way in which that differs from the trace."""
        asked, turns = self.workload, self.turns
        prompts = sum(map(self.prompt_tokens, turns))
        notes = [
            f"{len(turns):,} of the trace's {len(self._trace):,} requests are measured, from "
            f"{len({turn.session for turn in turns}):,} sessions over {self.seconds:,.0f} s. "
            f"Their prompts average {prompts / len(turns):,.0f} tokens, of which "
            f"{sum(map(self.reusable_tokens, turns)) / prompts:.1%} are reusable"
        ]
        if asked.start or asked.time:
            end = f"{asked.start + asked.time:g} s" if asked.time else "its end"
            notes.append(
                f"The trace spans {self._span()}, and is sent from {asked.start:g} s to {end}"
            )
        if self.earlier:
            notes.append(
                f"{len(self.earlier):,} earlier requests, whose prefixes are reused in that "
                "window, are sent first and not measured"
            )
        if asked.sessions < 1:
            notes.append(f"Of its {self._sessions:,} sessions, {100 * asked.sessions:g}% are kept")
        if asked.speed != 1:
            notes.append(f"Requests arrive at {asked.speed:g} times the trace's speed")
        if asked.length_scale != 1:
            notes.append(f"Prompts and answers are {asked.length_scale:g} times their length")
        if silent := sum(not turn.request.output_tokens for turn in turns):
            notes.append(f"{silent:,} requests have no output_length, and ask for one token")
        return notes

    def _span(self) -> str:
        return f"{self._trace[-1].time - self._trace[0].time:,.0f} s"


def _is_kept(session: int, share: float) -> bool:
    """Evenly, in the order in which they begin."""
    return math.ceil((session + 1) * share) > math.ceil(session * share)
