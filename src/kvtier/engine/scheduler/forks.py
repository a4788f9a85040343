"""Where the prefixes of an engine's requests part, for models with windows or recurrent state.

The device can share a prefix only up to a place for which it has those. A load that went past the
fork would leave none there, and every branch would need its own copy of the trunk.
"""

import bisect
import math
from collections import Counter

_LEAST_OTHERS = 2  # stopping costs one branch's computing, so it has to save several copies


class Forks:
    def __init__(self) -> None:
        self._by_request: dict[str, list[bytes]] = {}
        self._requests: Counter[bytes] = Counter()  # by prefix hash

    def add(self, request_id: str, prefix_hashes: list[bytes]) -> None:
        self.remove(request_id)
        self._by_request[request_id] = prefix_hashes
        self._requests.update(prefix_hashes)

    def remove(self, request_id: str) -> None:
        for prefix_hash in self._by_request.pop(request_id, ()):
            self._requests[prefix_hash] -= 1
            if not self._requests[prefix_hash]:
                del self._requests[prefix_hash]

    def shared(self, request_id: str) -> int:
        """How many chunks of its prefix another request has too."""
        prefix_hashes = self._by_request.get(request_id, [])
        # Finds the first that no other has. No other has a later one either.
        return bisect.bisect_left(prefix_hashes, True, key=lambda each: self._requests[each] < 2)

    def within(self, prefix_hashes: list[bytes], start: int, end: int, size: int) -> int | None:
        """The token of the first fork in the second half of a load from `start` to `end`."""
        middle = math.ceil((start + end) / 2 / size)
        for position in range(max(1, middle), end // size):
            before, after = prefix_hashes[position - 1], prefix_hashes[position]
            if self._requests[before] - self._requests[after] >= _LEAST_OTHERS:
                return position * size
        return None
