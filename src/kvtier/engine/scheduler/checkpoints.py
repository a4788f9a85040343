"""Windows and recurrent state are stored only where a later hit can be wanted.

A checkpoint is such a place, counted in chunks. The end of an output is one too, but nobody knows
it beforehand: an output's windows go to the server as a trail, of which that keeps the end.
"""

from collections.abc import Iterable

from kvtier.engine.scheduler import block_tables
from kvtier.engine.scheduler.block_tables import SavedState
from kvtier.engine.scheduler.interfaces import BlockTables
from kvtier.engine.scheduler.state import RequestState
from kvtier.engine.transfer import ChunkCopy
from kvtier.protocol.geometry import PROMPT_MARGIN, Geometry


class Checkpoints:
    """At the prompt's end, a little before it, and where others have been seen to part from it."""

    def __init__(self, state: RequestState, geometry: Geometry) -> None:
        request, result, size = state.request, state.ticket.result, geometry.chunk_tokens
        # As seen by the engine's cache, among its requests, and by the server.
        forks = (request.fork // size, state.load.shared, result.shared if result else 0)
        end = min(request.prompt_tokens, state.hints.store_tokens)
        self.in_prompt = {*geometry.checkpoints(end, PROMPT_MARGIN), *forks} - {0}
        self._prompt_chunks = request.prompt_tokens // size
        self._geometry = geometry

    def windows(
        self, prefix_hashes: list[bytes], tables: BlockTables, first: int
    ) -> list[ChunkCopy]:
        """The chunks of windows that are worth storing, from position `first` on."""
        geometry, stop, chunks = self._geometry, len(prefix_hashes), []
        of_output = range(max(first, self._prompt_chunks), stop)
        for number, group in enumerate(geometry.groups):
            if group.window is None or group.recurrent:
                continue
            needed = {at for hit in self.in_prompt for at in geometry.window_at(group, hit)}
            needed = {at for at in needed if first <= at < stop}
            for position in sorted(needed.union(of_output)):
                place = [(position, number)]
                for chunk in block_tables.to_store(geometry, prefix_hashes, tables, place):
                    chunk.trail = 0 if position in needed else position + 1
                    chunks.append(chunk)
        return chunks

    def states(self, prefix_hashes: list[bytes], saved: Iterable[SavedState]) -> list[ChunkCopy]:
        """Those worth storing, of the recurrent states that the engine has saved."""
        geometry, chunks = self._geometry, []
        for group, block, end in saved:
            count, rest = divmod(end, geometry.chunk_tokens)
            is_wanted = count in self.in_prompt or count > self._prompt_chunks
            if is_wanted and not rest and count <= len(prefix_hashes):
                chunk = block_tables.saved_state(geometry, prefix_hashes, group, block, count)
                chunk.trail = 0 if count in self.in_prompt else count
                chunks.append(chunk)
        return chunks
