import asyncio
import itertools
from types import SimpleNamespace

from kvtier.server import node


def test_a_clear_waits_while_files_go_and_gives_up_when_none_does(monkeypatch):
    monkeypatch.setattr(node, "time", SimpleNamespace(monotonic=itertools.count(step=2).__next__))
    left = itertools.chain(range(50, 7, -1), itertools.repeat(7))
    asyncio.run(node._drain(left.__next__))
    assert next(left) == 7
