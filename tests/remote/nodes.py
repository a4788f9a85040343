import numpy as np
import pytest

from kvtier.bench.processes import CacheServer, wait_until
from kvtier.bench.stand_in import StandIn

PASSWORD = "s3cr3t/p@ss word"


def on(*kinds):
    return pytest.mark.parametrize("store", kinds, indirect=True)


def name_of(store, link):
    (name,) = (name for name in store.names() if link.hex() in name)
    return name


class Node:
    """A server and an engine whose KV is a function of the links, so that loads can be checked."""

    def __init__(self, stack, folder, *flags):
        flags = ("--ram", "8MiB", "--timeout", "30", *flags)  # a busy machine is no outage
        self.server = CacheServer(*flags, socket=folder / "s", log=folder / "log")
        stack.callback(self.server.kill)
        self.server.start().wait()
        self.engine = stack.enter_context(StandIn(self.server.socket, blocks=128))
        self.server.wait_for_engines()

    @property
    def remote(self):
        return self.server.status()["tiers"]["remote"]["queues"][0]

    def store(self, links):
        kv = self._kv(links)
        self.engine.kv[:, : kv.shape[1]] = kv
        assert self.engine.store(links) == len(links)

    def share(self, links):
        self.store(links)
        self.flush()

    def flush(self):
        wait_until(
            lambda: not self.server.status()["tiers"]["remote"]["pending_writes"], "the writes", 20
        )

    def load(self, links):
        """How many chunks arrived. Each must be exact."""
        self.engine.kv[:] = 0
        count = self.engine.load(links)
        blocks = count * self.engine.chunk_blocks
        assert np.array_equal(self.engine.kv[:, :blocks], self._kv(links)[:, :blocks])
        return count

    def fetch(self, links):
        hit = self.engine.look_up(links).hit
        return self.load(links[:hit]) if hit else 0

    def wait_for_remote(self, up):
        wait_until(lambda: self.remote["up"] == up, f"the remote's `up` to be {up}", 30)

    def wait_for_baseline(self):
        self.engine.end_request()
        wait_until(
            lambda: not any(self.server.status()[name] for name in ("pins", "tickets")),
            "pins and tickets to end",
            30,
        )

    def _kv(self, links):
        shape = self.engine.kv[:, : self.engine.chunk_blocks].shape
        chunks = [np.random.default_rng([*k]).integers(1, 256, shape, np.uint8) for k in links]
        return np.concatenate(chunks, axis=1)
