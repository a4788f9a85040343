"""What goes wrong during a soak. Each fault is over when its method returns."""

import os
import random
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from urllib.error import HTTPError

from kvtier.protocol.keys import tenant_id
from kvtier.tools.bench.soak.rig import Rig
from kvtier.tools.harness.processes import wait_until

_DAMAGED_SHARE = 0.02
_CLOCK_SECONDS = 1  # a file system's clock may be coarser than ours


class Faults:
    def __init__(self, rig: Rig, seed: int) -> None:
        self._rig, self._server, self._random = rig, rig.server, random.Random(seed)
        self._kills: dict[Callable[[], None], int] = {self.kill_engine: 2, self.kill_server: 6}
        self._others: dict[Callable[[], None], int] = {
            self.damage_files: 8,
            self.clear_ram: 3,
            self.clear_node: 2,
            self.freeze_server: 2,
            self.erase_tenant: 3,
        }
        if rig.remote_link:
            self._others |= {self.damage_remote: 4, self.cut_off_remote: 2, self.freeze_remote: 2}
        self.counts = {_name(fault): 0 for fault in self._kills | self._others}
        self.unerased_entries = 0

    def inject(self, kills: bool) -> None:
        weights = self._others | self._kills if kills else self._others
        (fault,) = self._random.choices(list(weights), list(weights.values()))
        fault()
        self.counts[_name(fault)] += 1

    def revive_engines(self) -> None:
        for pair in self._rig.pairs:
            if not pair.victim_is_up:
                pair.victim_is_up = pair.victim.is_ready()

    def kill_engine(self) -> None:
        pair = self._random.choice(self._rig.pairs)
        pair.victim_is_up = False
        pair.victim.kill()
        pair.victim.start()

    def kill_server(self) -> None:
        self._server.kill()
        time.sleep(self._random.uniform(0, 2))
        self._server.start().wait()

    def freeze_server(self) -> None:
        self._freeze([self._server.pid])

    def clear_ram(self) -> None:
        self._server.clear("ram")

    def clear_node(self) -> None:
        """As if it were a new one, which has all from the remote."""
        self._insist(lambda: self._server.clear("disk"))
        self.clear_ram()

    def damage_files(self) -> None:
        self._damage_some(sorted(self._rig.disk.glob("kvtier/*/*/*")))

    def erase_tenant(self) -> None:
        """Its traffic goes on, so only entries from before the erasure must be gone."""
        salt, began = self._random.choice(self._rig.salts), time.time()
        self._insist(lambda: self._server.post("/clear", {"tenant": salt}))
        for path in self._remote_files(f"*.{tenant_id(salt).hex()}"):
            with suppress(FileNotFoundError):
                if path.stat().st_mtime < began - _CLOCK_SECONDS:
                    self.unerased_entries += 1

    def damage_remote(self) -> None:
        self._damage_some(self._remote_files("*"))

    def cut_off_remote(self) -> None:
        """A link that leads to itself fails every call."""
        link = self._rig.remote_link
        assert link
        directory = link.readlink()
        _point(link, link)
        try:
            self._pause()
        finally:
            _point(link, directory)

    def freeze_remote(self) -> None:
        """As a mount that hangs does, this stops the server's child in the midst of its I/O."""
        self._freeze([pid for pid in self._server.pids() if pid != self._server.pid])

    def _insist(self, clear: Callable[[], None]) -> None:
        """While a tier is still away, the server asks for another try."""

        def is_cleared() -> bool:
            try:
                clear()
            except HTTPError:
                return False
            return True

        wait_until(is_cleared, f"a clear to succeed: see {self._server.log}")

    def _remote_files(self, pattern: str) -> list[Path]:
        link = self._rig.remote_link
        return sorted(link.glob(f"kvtier-v*/*/{pattern}")) if link else []

    def _pause(self) -> None:
        time.sleep(self._random.uniform(0.5, 6))

    def _freeze(self, pids: list[int]) -> None:
        try:
            _signal(pids, signal.SIGSTOP)
            self._pause()
        finally:
            _signal(pids, signal.SIGCONT)

    def _damage_some(self, files: list[Path]) -> None:
        for path in self._random.sample(files, int(len(files) * _DAMAGED_SHARE)):
            with suppress(FileNotFoundError):
                self._damage(path, self._random.choice(files))

    def _damage(self, path: Path, other: Path) -> None:
        at = self._random.randrange(path.stat().st_size + 1)
        match self._random.randrange(4):
            case 0:
                path.unlink()
            case 1:
                os.truncate(path, at)
            case 2:
                other.replace(path)  # intact bytes under another key
            case _:
                with path.open("r+b") as file:
                    os.pwrite(file.fileno(), os.urandom(4), at)


def _name(fault: Callable[[], None]) -> str:
    return fault.__name__.replace("_", " ")


def _signal(pids: list[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):  # the server may replace its child
            os.kill(pid, number)


def _point(link: Path, target: Path) -> None:
    """In one step, or the server would make a directory in the link's place."""
    new = link.with_suffix(".new")
    new.symlink_to(target)
    new.replace(link)
