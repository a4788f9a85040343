"""A request's claim on its prefix, and the story that it leaves."""

from kvtier.core.chunk import Chunk, Visit
from kvtier.core.engine import Engine
from kvtier.core.ledger import Ledger, Reason, Story
from kvtier.core.planner import Stream
from kvtier.protocol import Lookup, LookupResult, Started


class Ticket:
    def __init__(self, engine: Engine, lookup: Lookup, arrival: int, now: float) -> None:
        assert engine.hello is not None
        self.engine = engine
        self.lookup = lookup
        self.arrival = arrival
        self.arrived = now
        self.asked = now  # when its latest lookup came
        self.visit: Visit | None = None
        self.story = Story(lookup.request_id, engine.hello.name, lookup.prompt_tokens)
        self.found: LookupResult | None = None
        self.tiers = b""  # where each chunk of its hit was when it was first seen
        self.claims: list[Chunk] = []
        self.stream: Stream | None = None
        self.cold: set[Chunk] = set()  # needed, and not in RAM at arrival
        self.fetched: set[Chunk] = set()  # read for it, and not yet loaded
        self.probing = False
        self.probe_after = 0.0
        self.hit_tokens = 0
        self.beyond_hit = Reason.NEVER_STORED
        self.within_hit = Reason.LATE  # why a hit was not used after all
        self.note("arrived", now)

    def note(self, event: str, now: float) -> None:
        if "scheduled" not in self.story.timeline:
            self.story.timeline[event] = round(now - self.arrived, 6)

    def settle(self, started: Started, ledger: Ledger, now: float) -> None:
        """Count each prompt token once, and say why the computed ones missed."""
        story = self.story
        if story.tokens or not started.tokens:
            return
        self.note("scheduled", now)
        story.tokens = {str(source): count for source, count in started.tokens.items() if count}
        account = ledger.account(story.engine)
        account.requests += 1
        for source, count in story.tokens.items():
            account.tokens[source] += count
        total, computed = sum(story.tokens.values()), story.tokens.get("computed", 0)
        unused = max(0, min(self.hit_tokens, total - 1) - (total - computed))
        within = Reason.CHEAPER if started.declined else self.within_hit
        beyond = Reason.NAMESPACE if story.differing_fields else self.beyond_hit
        for reason, count in ((within, unused), (beyond, computed - unused)):
            if count:
                story.missed[reason.value] = story.missed.get(reason.value, 0) + count
                ledger.missed[reason.value] += count
