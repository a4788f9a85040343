"""Long work, done a slice at a time between the messages."""

from collections import deque
from collections.abc import Iterator

Chore = Iterator[None]  # a generator that yields after each slice


class Chores:
    def __init__(self) -> None:
        self._chores: deque[Chore] = deque()

    def __bool__(self) -> bool:
        return bool(self._chores)

    def add(self, chore: Chore) -> None:
        self._chores.append(chore)

    def advance(self) -> None:
        """Do one slice of one chore."""
        if self._chores:
            chore = self._chores.popleft()
            for _ in chore:
                self._chores.append(chore)
                break
