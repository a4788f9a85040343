"""How a trace's requests build on one another. It names no sessions, so its hashes tell."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from kvtier.tools.simulate.trace import Request


@dataclass(eq=False)
class Turn:
    request: Request
    shared_blocks: int  # the leading ones, which earlier requests had too
    source: "Turn | None" = field(repr=False)  # an earlier turn that had them all
    parent: "Turn | None" = field(default=None, repr=False)  # the source, if this one extends it
    session: int = 0  # numbered as they begin
    number: int = 1  # in its session


def link(requests: Sequence[Request]) -> list[Turn]:
    """A turn for each request. They must be in order of time."""
    turns, sessions = [], 0
    owners: dict[bytes, Turn] = {}
    continued: set[Turn] = set()
    for request in requests:
        keys = request.keys
        shared = next((n for n, key in enumerate(keys) if key not in owners), len(keys))
        turn = Turn(request, shared, owners[keys[shared - 1]] if shared else None)
        if turn.source and _extends(request, turn.source.request, shared):
            turn.parent = turn.source
            owners[keys[-1]] = turn  # even if it adds no whole block, the next turn follows it
        owners.update(dict.fromkeys(keys[shared:], turn))
        # A branch is a session of its own, or a bare system prompt would make one of them all.
        if turn.parent and turn.parent not in continued:
            continued.add(turn.parent)
            turn.session, turn.number = turn.parent.session, turn.parent.number + 1
        else:
            turn.session, sessions = sessions, sessions + 1
        turns.append(turn)
    return turns


def _extends(later: Request, earlier: Request, shared_blocks: int) -> bool:
    """A chat template may rewrite a prompt's end, so the last block need not be shared."""
    return (
        shared_blocks >= len(earlier.keys) - 1
        and later.prompt_tokens > earlier.prompt_tokens
        and later.time > earlier.time
    )
