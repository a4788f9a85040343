import pytest
import torch

from kvtier import protocol
from kvtier.tools.bench.gpu.model import VOCABULARY, Transformer
from kvtier.tools.bench.gpu.rig import engine_for
from kvtier.tools.harness.stand_in import hashes_of
from tests.support.servers import flush

pytestmark = pytest.mark.gpu
BLOCKS, CHUNKS, STORED = 160, 4, 1024


def test_logits_are_the_same_with_kv_from_ram_and_from_disk(place, lab):
    server = lab.server("--disk", lab.disk, ram="64MiB")
    model = Transformer(place, layers=4, width=256, blocks=BLOCKS)
    tokens, prefix_hashes = (
        torch.randint(VOCABULARY, (STORED + 40,), device=place),
        hashes_of("a", CHUNKS),
    )

    def go_on(table):
        return model.logits(tokens[STORED:], table, STORED)

    with engine_for(server.socket, model.kv) as engine:
        table = torch.randperm(BLOCKS, device=place)
        blocks = table.tolist()
        engine.look_up(prefix_hashes)
        recomputed = model.logits(tokens, table)[STORED:]
        assert engine.store(prefix_hashes, blocks) == CHUNKS
        expected = go_on(table)
        torch.testing.assert_close(expected, recomputed, atol=0.2, rtol=0)  # they round apart

        for tier in (protocol.RAM, protocol.DISK):
            table = torch.randperm(BLOCKS, device=place)
            for layer in model.kv:
                layer.zero_()
            assert (go_on(table) - expected).abs().max() > 0.2  # the KV matters
            assert engine.look_up(prefix_hashes).tiers == bytes([tier]) * CHUNKS
            assert engine.load(prefix_hashes, table.tolist()) == CHUNKS
            assert torch.equal(go_on(table), expected)
            engine.end_request()
            flush(server)
            server.clear("ram")
