import pytest
import torch

from kvtier.engine.identity import checksum as module
from kvtier.engine.identity.checksum import checksum


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float8_e4m3fn, torch.float32])
def test_any_flipped_bit_shows(monkeypatch, dtype):
    monkeypatch.setattr(module, "_SLAB_BYTES", 1 << 15)
    generator = torch.Generator().manual_seed(0)
    raw = torch.randint(256, (80_004,), dtype=torch.uint8, generator=generator)
    seen = {checksum([raw.view(dtype)])}
    assert checksum([raw.clone().view(dtype)]) in seen
    places = [0, 32_767, 32_768, 80_003, *range(5, 80_000, 1999)]
    for number, place in enumerate(places):
        changed = raw.clone()
        changed[place] ^= 1 << number % 8
        seen.add(checksum([changed.view(dtype)]))
    assert len(seen) == len(places) + 1


def test_order_shows_within_a_tensor_and_between_them():
    a, b = torch.arange(9000.0), torch.ones(9000)
    rows_swapped = torch.cat([a[4096:8192], a[:4096], a[8192:]])
    cases = [a, b], [b, a], [a.flip(0), b], [rows_swapped, b]
    assert len({checksum(case) for case in cases}) == len(cases)


def test_views_scalars_and_empty_tensors_are_read():
    raw = torch.arange(16_385 * 3).to(torch.uint8)
    views = [raw[1 : 1 + 16_384], raw[::2], raw.view(3, -1).t(), torch.tensor(1.5), torch.empty(0)]
    before = checksum(views)
    raw[2] += 1
    assert checksum(views) != before
