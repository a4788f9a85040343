from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvtier import protocol
from kvtier.core.cache import Cache
from kvtier.core.config import Config
from kvtier.protocol.geometry import Group
from kvtier.protocol.wire import GREETING, MAGIC, Parser, frame
from kvtier.server.connections import DECODER

HASHES = [bytes([n]) * 16 for n in range(3)]
CHUNKS = [protocol.ChunkKey(0, HASHES[0], 2), protocol.ChunkKey(0, HASHES[1], 2, HASHES[0])]
SENT = [
    (0, protocol.SchedulerHello("e", "e", "m", "kv_both", {"a": "b"}, (Group(128),), 1)),
    (1, protocol.WorkerHello("e", 0, (protocol.GroupShard(bytes(8), 100),))),
    (1, protocol.Store(1, 1, CHUNKS)),
    (1, protocol.Copied(1, 2)),
    (0, protocol.Lookup(1, HASHES, 1, 900, tail_end=700, offers="x")),
    (0, protocol.Refresh(1, 2)),
    (1, protocol.Load(2, 1, CHUNKS)),
    (0, protocol.Started(1, {"ram": 512})),
    (1, protocol.End(2)),
    (0, protocol.Close(1)),
]
STREAM = GREETING.pack(MAGIC, protocol.VERSION) + b"".join(frame(m) for _, m in SENT)
places = st.integers(0, len(STREAM) - 1)
quick = settings(derandomize=True, database=None, deadline=None, max_examples=400)


class Nowhere:
    send = submit = move = record = lambda *_: None


@quick
@given(st.lists(places))
def test_frames_read_the_same_however_they_are_cut(cuts):
    parser, cuts = Parser(DECODER), sorted(cuts)
    pieces = [STREAM[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    assert [message for piece in pieces for message in parser.feed(piece)] == [m for _, m in SENT]


@pytest.mark.fault(13)
@quick
@given(st.dictionaries(places, st.integers(0, 255), min_size=1, max_size=3))
def test_damaged_frames_raise_nothing_but_a_protocol_error(damage):
    data = bytes(damage.get(place, byte) for place, byte in enumerate(STREAM))
    cache = Cache(Config(pool_bytes=1 << 16, segment_bytes=1 << 16), Nowhere(), 0)
    with suppress(protocol.ProtocolError):
        for (peer, _), message in zip(SENT, Parser(DECODER).feed(data), strict=False):
            cache.handle(peer, message, 1)
            cache.tick(1)
    for peer in (0, 1):
        cache.disconnect(peer, 2)
    assert cache.storage.holds.pins == 0
