"""Answers lookups, and keeps each waiting request's prefix safe and on its way to RAM."""

import itertools

from kvtier.core.chunk import Chunk
from kvtier.core.engine import Engine, Shape
from kvtier.core.eviction import POLICIES
from kvtier.core.handoffs import Handoffs
from kvtier.core.io import Outside
from kvtier.core.ledger import Ledger, Reason
from kvtier.core.planner import WAITING, Planner, Stream
from kvtier.core.remote import probe_seconds
from kvtier.core.sizing import Sizing
from kvtier.core.storage import Config, Storage
from kvtier.core.survey import Survey
from kvtier.core.ticket import Ticket
from kvtier.protocol import (
    ABSENT,
    DISK,
    MAX_OPEN,
    RAM,
    Close,
    Lookup,
    LookupResult,
    ProtocolError,
    Started,
)

_WORKERS_SECONDS = 1.0  # after a restart, workers reconnect a moment later than their scheduler
_PROBE_AGAIN_SECONDS = 0.02
_REFRESHED_PER_TICK = 16


class Tickets:
    def __init__(
        self, config: Config, storage: Storage, planner: Planner, ledger: Ledger, outside: Outside
    ) -> None:
        self.open: dict[Engine, dict[int, Ticket]] = {}
        self.handoffs = Handoffs(storage)
        self.sizing = Sizing(POLICIES[config.policy], config.pool_bytes, config.disk_bytes)
        self._timeout = config.timeout
        self._storage = storage
        self._planner = planner
        self._ledger = ledger
        self._outside = outside
        self._arrivals = itertools.count()
        self._unanswered: dict[Ticket, None] = {}
        self._by_stream: dict[Stream, Ticket] = {}
        self._losses = 0

    def get(self, engine: Engine, number: int) -> Ticket | None:
        return self.open.get(engine, {}).get(number)

    def look_up(self, engine: Engine, lookup: Lookup, now: float) -> None:
        tickets = self.open.setdefault(engine, {})
        if ticket := tickets.get(lookup.ticket):
            self._release(ticket)
            if lookup.offers != ticket.lookup.offers:
                self.handoffs.seal(ticket.lookup.offers, now)
            ticket.lookup, ticket.asked, ticket.probe_after = lookup, now, 0.0
        elif len(tickets) >= MAX_OPEN:
            raise ProtocolError(f"more than {MAX_OPEN} open tickets")
        else:
            ticket = tickets[lookup.ticket] = Ticket(engine, lookup, next(self._arrivals), now)
            self._ledger.stories.append(ticket.story)
        self._unanswered[ticket] = None
        self._try_to_answer(ticket, now)

    def admit(self, ticket: Ticket, chunks: list[Chunk]) -> None:
        """A worker loads these chunks, and its load takes the staging over."""
        self._unstage(ticket)
        for chunk in ticket.cold.intersection(chunks):
            self._ledger.prefetches["on_time" if chunk.slot else "late"] += 1
            ticket.cold.remove(chunk)
            if chunk.slot or chunk in self._storage.ram.filling:
                ticket.fetched.discard(chunk)

    def start(self, engine: Engine, started: Started, now: float) -> None:
        if ticket := self.get(engine, started.ticket):
            if ticket in self._unanswered and ticket.lookup.awaits:
                ticket.beyond_hit = Reason.LATE
            ticket.settle(started, self._ledger, now)
            self._release(ticket)
            self.handoffs.end(ticket.lookup.awaits)

    def close(self, engine: Engine, close: Close, now: float) -> None:
        ticket = self.open.get(engine, {}).pop(close.ticket, None)
        if ticket is None:
            return
        self._release(ticket)
        lookup = ticket.lookup
        self.handoffs.end(lookup.awaits)
        self.handoffs.seal(lookup.offers, now)
        if not close.completed:
            self.handoffs.end(lookup.offers)
        if engine.shape and ticket.story.tokens:
            per_link = engine.shape.geometry.chunk_tokens
            prefix_hashes = lookup.prefix_hashes[
                : len(lookup.prefix_hashes) - bool(lookup.tail_end)
            ]
            prompt = lookup.prompt_tokens
            self._outside.record(
                ticket.arrived,
                prompt,
                close.output_tokens,
                prefix_hashes[: prompt // per_link],
                per_link,
            )

    def close_all(self, engine: Engine, now: float) -> None:
        for number in list(self.open.get(engine, ())):
            self.close(engine, Close(number), now)
        self.open.pop(engine, None)

    def answer_pending(self, now: float) -> None:
        for ticket in list(self._unanswered):
            self._try_to_answer(ticket, now)

    def refresh(self, now: float) -> None:
        """Tell schedulers how their prefetches are getting on, and of hits that have shrunk."""
        if self._losses != self._storage.index.losses:
            self._losses = self._storage.index.losses
            tickets = list(self._by_stream.values())
        else:
            staged = filter(None, map(self._by_stream.get, self._planner.staged))
            unready = (ticket for ticket in staged if ticket.found and ticket.found.wait)
            tickets = list(itertools.islice(unready, _REFRESHED_PER_TICK))
        for ticket in tickets:
            if (shape := ticket.engine.shape) and ticket.found:
                survey = Survey(ticket.lookup, shape, self._storage, now)
                changed = survey.hit != ticket.found.hit
                self._answer(ticket, survey, now)
                if changed:
                    self._plan(ticket, survey, now)

    def _try_to_answer(self, ticket: Ticket, now: float) -> None:
        engine, lookup = ticket.engine, ticket.lookup
        if engine.shape is None:
            if now > engine.joined + _WORKERS_SECONDS or engine.trouble or not lookup.prefix_hashes:
                del self._unanswered[ticket]
                self._send(ticket, LookupResult(lookup.ticket, lookup.attempt))
            return
        if ticket.probing:
            return
        survey = Survey(lookup, engine.shape, self._storage, now)
        waits = survey.hit < survey.limit and self._may_find_more(ticket, survey, now)
        if not waits:
            del self._unanswered[ticket]
            self._answer(ticket, survey, now)
        # The answer is on its way before any bookkeeping is done.
        first = ticket.visit is None
        if first:
            ticket.tiers = survey.tiers  # prefetching starts now, though the answer may wait
            self._visit(ticket, survey, now)
        if first or not waits:
            self._plan(ticket, survey, now)

    def _may_find_more(self, ticket: Ticket, survey: Survey, now: float) -> bool:
        remote, waited = self._storage.remote, now - ticket.asked
        awaits = ticket.lookup.awaits
        coming = bool(awaits) and waited < self._timeout and self.handoffs.may_grow(awaits)
        if remote and remote.up and awaits not in self.handoffs.leases:
            due = now >= ticket.probe_after if coming else not ticket.probe_after
            if due and remote.can_probe:
                self._probe(ticket, survey, now)
                return True
            coming |= due and waited < probe_seconds(self._timeout)
        return coming

    def _probe(self, ticket: Ticket, survey: Survey, now: float) -> None:
        remote, shape, lookup = self._storage.remote, survey.shape, ticket.lookup
        assert remote is not None
        positions = range(survey.first_gap(), survey.limit)
        rows = {position: [keys[position] for keys in survey.keys] for position in positions}
        find, levels = self._storage.index.chunks.get, self._storage.levels
        rows = {p: row for p, row in rows.items() if ABSENT in levels(map(find, row), now)}

        def answer(found: set[bytes], now: float) -> None:
            ticket.probing, ticket.probe_after = False, now + _PROBE_AGAIN_SECONDS
            if ticket in self._unanswered and ticket.lookup is lookup:
                for position in rows:
                    self._claim_remote(ticket, shape, position, found, now)

        ticket.probing = True
        remote.probe(list(rows.values()), len(shape.full), now, answer)

    def _claim_remote(
        self, ticket: Ticket, shape: Shape, position: int, found: set[bytes], now: float
    ) -> None:
        prefix_hashes, storage = ticket.lookup.prefix_hashes, self._storage
        prefix_hash, after = (
            prefix_hashes[position],
            prefix_hashes[position - 1] if position else None,
        )
        for strand in shape.strands:
            if prefix_hash + strand.part in found and storage.remote and ticket.visit:
                parent = shape.parent_key(strand.part, prefix_hash, after)
                chunk = storage.index.claim(
                    prefix_hash + strand.part, strand.size, parent, ticket.visit
                )
                storage.remote.trust(chunk, now)
                ticket.claims.append(chunk)

    def _answer(self, ticket: Ticket, survey: Survey, now: float) -> None:
        lookup, ready, tiers = ticket.lookup, survey.longest(RAM), survey.tiers
        tiers = ticket.tiers = ticket.tiers[: len(tiers)] + tiers[len(ticket.tiers) :]
        wait = self._wait(ticket, survey) if ready < survey.hit else 0.0
        # A hand-off should be in RAM, so the prefiller stores even what the disk has.
        stored = survey.stored(RAM if lookup.offers else DISK)
        found = LookupResult(
            lookup.ticket, lookup.attempt, survey.hit, ready, survey.floor, stored, wait, tiers
        )
        if found != ticket.found:
            self._send(ticket, found)
        if not wait and survey.hit > survey.start:
            ticket.note("read", now)
        ticket.hit_tokens = survey.tokens(survey.hit) if survey.hit > survey.start else 0
        ticket.beyond_hit = self._why_no_more(ticket, survey)

    def _send(self, ticket: Ticket, found: LookupResult) -> None:
        ticket.found = found
        if ticket.engine.scheduler is not None:
            self._outside.send(ticket.engine.scheduler, found)

    def _wait(self, ticket: Ticket, survey: Survey) -> float:
        storage = self._storage
        own = sum([chunk.size for chunk in survey.needed() if chunk.slot is None])
        ahead = self._planner.bytes_ahead((WAITING, ticket.lookup.priority, ticket.arrival))
        if storage.remote and survey.longest(DISK) < survey.hit:
            return (own + ahead) / storage.remote.queue.read_speed
        return (own + ahead) / sum(queue.read_speed for queue in storage.disks.queues)

    def _why_no_more(self, ticket: Ticket, survey: Survey) -> Reason:
        if survey.hit >= survey.limit:
            return Reason.NEVER_STORED
        if reason := self._ledger.why_gone(ticket.lookup.prefix_hashes[survey.hit]):
            return reason
        return Reason.LATE if ticket.lookup.awaits else Reason.NEVER_STORED

    def _visit(self, ticket: Ticket, survey: Survey, now: float) -> None:
        lookup, shape, keys = ticket.lookup, survey.shape, survey.chain()
        size = shape.strands[0].size
        ticket.visit = self._storage.index.visit(keys, size, now)
        if keys and not lookup.awaits:
            per_key = shape.geometry.chunk_tokens * len(lookup.prefix_hashes) / len(keys)
            self.sizing.observe(keys, size, per_key, lookup.prompt_tokens, now)
        differing = self._ledger.note_namespace(lookup.fingerprint, ticket.engine.namespace)
        if differing and not survey.hit:
            ticket.story.differing_fields = differing
        if lookup.offers:
            self.handoffs.offer(lookup, shape, ticket.visit)
        self._storage.write_through(filter(None, map(self._storage.index.chunks.get, keys)), now)

    def _plan(self, ticket: Ticket, survey: Survey, now: float) -> None:
        """Claim all that is there, device hits included, and queue what a load would need."""
        earlier, ticket.claims = ticket.claims, survey.present()
        for chunk in ticket.claims:
            chunk.claims += 1
        self._unstage(ticket)
        self._storage.index.release(earlier)
        if needed := survey.needed():
            order = (WAITING, ticket.lookup.priority, ticket.arrival)
            ticket.stream = Stream(ticket.engine.id, order, needed)
            ticket.cold.update([chunk for chunk in needed if chunk.slot is None])
            self._by_stream[ticket.stream] = ticket
            self._planner.add(ticket.stream)

    def _unstage(self, ticket: Ticket) -> None:
        stream, ticket.stream = ticket.stream, None
        if stream is not None:
            ticket.fetched |= stream.fetched
            del self._by_stream[stream]
            self._planner.remove(stream)

    def _release(self, ticket: Ticket) -> None:
        self._unanswered.pop(ticket, None)
        self._unstage(ticket)
        self._ledger.prefetches["wasted"] += len(ticket.fetched)
        self._storage.index.release(ticket.claims)
        ticket.claims, ticket.cold, ticket.fetched = [], set(), set()
