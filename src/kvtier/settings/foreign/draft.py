"""What other caches' names have come to so far."""

from kvtier.printable import printable
from kvtier.settings.foreign.rules import Refused
from kvtier.settings.given import Given


class Draft:
    def __init__(self) -> None:
        self.parts: dict[str, Given] = {}  # settings, and parts such as `remote.password`
        self.notes: list[str] = []
        self.refusals: list[tuple[str, Refused]] = []  # each after its origin

    def put(self, given: Given) -> None:
        loser = self.parts.get(given.name)
        if loser and loser.source > given.source:
            given, loser = loser, given
        if loser and loser.value != given.value:
            self.note(conflict(given.name, given.origin, loser.origin))
        self.parts[given.name] = given

    def pop_parts_of(self, setting: str) -> dict[str, Given]:
        names = [name for name in self.parts if name.startswith(f"{setting}.")]
        return {name.partition(".")[2]: self.parts.pop(name) for name in names}

    def no_effect(self, origin: str, why: str) -> None:
        self.note(f"{origin if ' ' in origin else repr(origin)} has no effect: {why}")

    def note(self, text: str) -> None:
        self.notes.append(printable(text, keep=""))


def conflict(setting: str, winner: str, loser: str) -> str:
    return f"{setting} is set twice: {winner} wins over {loser}"
