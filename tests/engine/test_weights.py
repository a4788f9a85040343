import time

import numpy as np
import pytest
from safetensors.numpy import save_file

from kvtier.engine.identity import weights


@pytest.mark.parametrize("changed", range(20))
def test_sampling_sees_a_change_to_any_one_tensor(tmp_path, monkeypatch, changed):
    monkeypatch.setattr(weights, "_READ_WHOLE_BYTES", 0)
    monkeypatch.setattr(weights, "_SAMPLES_PER_FILE", 1)
    tensors = {f"t{n}": np.zeros(3 if n % 2 else 50_000, np.float32) for n in range(20)}

    def identity():
        save_file(tensors, tmp_path / "model.safetensors")
        return weights.identity(weights.weight_files(tmp_path))

    before = identity()
    assert identity() == before
    tensors[f"t{changed}"] += 1
    assert identity() != before


def test_other_formats_are_sampled_evenly(tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "_READ_WHOLE_BYTES", 0)
    path, identities = tmp_path / "model.gguf", set()
    for last in (b"a", b"b"):
        path.write_bytes(b"GGUF" + bytes(100_000) + last * 5000)
        identities.add(weights.identity([path]))
    assert len(identities) == 2


def relink(folder):
    (folder / "current").unlink()
    (folder / "current").symlink_to("b")


def swap_folders(folder):
    (folder / "a").rename(folder / "aside")
    (folder / "b").rename(folder / "a")


@pytest.mark.parametrize(
    ("change", "is_replaced"),
    [
        (relink, True),
        (swap_folders, True),
        (lambda folder: (folder / "b/weights").replace(folder / "a/weights"), True),
        (lambda folder: (folder / "c").mkdir(), False),
        (lambda folder: (folder / "a/notes").touch(), False),
    ],
)
def test_older_files_that_take_the_place_of_others(tmp_path, monkeypatch, change, is_replaced):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "weights").write_text(name)
    (tmp_path / "current").symlink_to("a")
    started = time.time()
    monkeypatch.setattr(weights, "_process_started", lambda: started)
    time.sleep(0.02)  # files have a coarse clock
    change(tmp_path)
    files = [tmp_path / "current/weights"]
    assert not weights.changed_since_start(files)
    assert weights.replaced_since_start(files) == is_replaced
