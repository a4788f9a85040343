"""What goes wrong during a soak."""

import contextlib
import os
import random
import signal
import time
from collections import Counter
from pathlib import Path

from kvtier.tools.harness.processes import CacheServer, Engine


class Faults:
    def __init__(self, server: CacheServer, victim: Engine, disk: Path, seed: int) -> None:
        self.counts = Counter[str]()
        self.victim_is_up = True
        self._server, self._victim, self._disk = server, victim, disk
        self._random = random.Random(seed)

    def inject(self, kills: bool) -> None:
        weights = {self.damage_files: 8, self.clear_ram: 3, self.freeze_server: 2}
        weights |= {self.kill_engine: 1, self.kill_server: 6} if kills else {}
        (fault,) = self._random.choices(list(weights), list(weights.values()))
        self.counts[fault.__name__.replace("_", " ")] += 1
        fault()

    def revive_engine(self) -> None:
        if not self.victim_is_up:
            self.victim_is_up = self._victim.is_ready()

    def kill_engine(self) -> None:
        self.victim_is_up = False
        self._victim.kill()
        self._victim.start()

    def kill_server(self) -> None:
        self._server.kill()
        time.sleep(self._random.uniform(0, 2))
        self._server.start().wait()

    def freeze_server(self) -> None:
        os.kill(self._server.pid, signal.SIGSTOP)
        try:
            time.sleep(self._random.uniform(0.5, 6))
        finally:
            os.kill(self._server.pid, signal.SIGCONT)

    def clear_ram(self) -> None:
        self._server.clear("ram")

    def damage_files(self) -> None:
        files = sorted(self._disk.glob("kvtier/*/*/*"))
        for path in self._random.sample(files, len(files) // 50):
            with contextlib.suppress(FileNotFoundError):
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
