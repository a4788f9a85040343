"""Tells the engines that publish KV events which positions have left this node."""

from kvtier import protocol
from kvtier.core.effects import Effects
from kvtier.core.index.entry import Entry
from kvtier.core.index.listener import IndexListener, Reason
from kvtier.core.tiers.devices import Devices
from kvtier.protocol import MAX_CHUNKS, REMOTE


class Removals(IndexListener):
    def __init__(self, effects: Effects, devices: Devices) -> None:
        self.subscribers: dict[int, None] = {}  # peers
        self._effects = effects
        self._devices = devices
        self._unsent: list[bytes] = []

    def removed(self, entry: Entry, mask: int, level: int, reason: Reason) -> None:
        if not self.subscribers or level == REMOTE or not mask & ~(entry.ram | entry.disk):
            return
        if reason is Reason.EVICTED and entry.prefix_hash in self._devices.copies:
            return  # it is to be written back, and nobody could announce it then
        position = entry.position
        if position is entry or not (position.ram or position.disk):  # windows come and go
            self._unsent.append(entry.prefix_hash)

    def add(self, prefix_hashes: list[bytes]) -> None:
        if self.subscribers:
            self._unsent += prefix_hashes

    def send(self) -> None:
        while self._unsent:
            message = protocol.Removed(self._unsent[:MAX_CHUNKS])
            del self._unsent[:MAX_CHUNKS]
            for peer in self.subscribers:
                self._effects.send(peer, message)
