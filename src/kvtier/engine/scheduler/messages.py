"""What the server is told of one request: its lookup, and what its hints ask for."""

from collections.abc import Iterator

from kvtier import protocol
from kvtier.engine.scheduler.hints import Release, Retain, Warm
from kvtier.engine.scheduler.state import (
    Access,
    Handoff,
    HandoffRole,
    KeyStatus,
    Phase,
    RequestState,
)
from kvtier.protocol import MAX_CHUNKS
from kvtier.protocol.geometry import Geometry


def wants_hit(state: RequestState) -> bool:
    return state.may(Access.LOAD) and state.phase is not Phase.RUNNING


def lookup_for(state: RequestState, geometry: Geometry, on_device: int) -> protocol.Lookup:
    request, ticket, handoff = state.request, state.ticket, state.handoff
    assert ticket.hasher is not None
    most_chunks = MAX_CHUNKS // len(geometry.groups) - 1
    tokens = min(request.tokens, most_chunks * geometry.chunk_tokens)
    lookup = protocol.Lookup(
        ticket.number,
        ticket.hasher.prefix_hashes(tokens),
        start=on_device // geometry.chunk_tokens,
        limit=min(request.tokens, request.most_cached + geometry.chunk_tokens - 1),
        priority=request.priority,
        request_id=request.id[:512],
        prompt_tokens=request.prompt_tokens,
        attempt=ticket.attempts,
        tenant=state.origin.tenant,
        bypass=state.bypass if ticket.keys is KeyStatus.EXACT else "not cacheable",
        decodes=state.decodes,
    )
    if lookup.prefix_hashes:
        lookup.fingerprint = request.fingerprint()
    if geometry.has_windows or geometry.has_rebuilt:
        lookup.limit = request.most_cached  # only full attention can go on within a chunk
    if _is_handing_off(state) and len(lookup.prefix_hashes) < most_chunks:
        _add_handoff(lookup, handoff, ticket.hasher.with_tail(handoff.name, handoff.end))
    if not wants_hit(state):
        lookup.limit = 0
    return lookup


def _is_handing_off(state: RequestState) -> bool:
    """A prefiller's hand-off outlives a preemption. A decoder has had its own by then."""
    if state.handoff.role is HandoffRole.DECODER:
        return state.phase is Phase.WAITING
    is_allowed = state.hints.store_tokens >= state.handoff.end
    return state.handoff.role is HandoffRole.PREFILLER and is_allowed


def _add_handoff(lookup: protocol.Lookup, handoff: Handoff, with_tail: list[bytes]) -> None:
    if not with_tail:
        return
    lookup.prefix_hashes = with_tail
    lookup.tail_end = handoff.end
    if handoff.role is HandoffRole.PREFILLER:
        lookup.offers = handoff.name
        lookup.limit = handoff.end - 1  # its own tail does not exist yet
    else:
        lookup.awaits = handoff.name


def hints_at_arrival(state: RequestState) -> Iterator[protocol.Message]:
    tenant = state.origin.tenant
    for action in state.hints.actions:
        if isinstance(action, Release):
            yield protocol.Release(tenant, action.lease_id)
        elif isinstance(action, Warm) and action.lease_id not in _retained(state):
            yield protocol.Warm(tenant, action.lease_id, action.delay_s)


def hints_at_end(state: RequestState, tokens: int) -> Iterator[protocol.Message]:
    """It has KV for so many tokens. A prefix that it retains can be warmed only after that."""
    hasher, tenant = state.ticket.hasher, state.origin.tenant
    if hasher is None or state.ticket.keys is not KeyStatus.EXACT:
        return
    for action in state.hints.actions:
        if isinstance(action, Retain) and state.may(Access.STORE):
            hashes = hasher.prefix_hashes(min(tokens, state.hints.store_tokens))[:MAX_CHUNKS]
            if hashes:
                yield protocol.Retain(tenant, action.lease_id, action.seconds, hashes)
    for action in state.hints.actions:
        if isinstance(action, Warm) and action.lease_id in _retained(state):
            yield protocol.Warm(tenant, action.lease_id, action.delay_s)


def _retained(state: RequestState) -> set[str]:
    return {action.lease_id for action in state.hints.actions if isinstance(action, Retain)}
