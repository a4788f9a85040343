import asyncio
import os
from unittest.mock import Mock

import pytest

from kvtier.core.chunk import Visit
from kvtier.server import node
from kvtier.settings import Settings


@pytest.mark.fault(2)
def test_what_is_fetched_while_the_remote_is_being_wiped_goes_too(monkeypatch):
    async def clear_all():
        monkeypatch.setattr(node, "open_remote", lambda *_: remote)
        served = node.Node(Settings(ram=1 << 20, remote="valkey://127.0.0.1:1"))
        storage = served.cache.storage

        def fetch():
            chunk = storage.index.claim(bytes(24), 100, None, Visit(0))
            storage.ram.install(chunk, storage.ram.allocate(100, 0))

        remote.wipe.side_effect = fetch
        await served.clear("all")
        os.close(served.pool.fd)
        return storage.index.ram.count

    remote = Mock()
    assert asyncio.run(clear_all()) == 0 and remote.wipe.called
