import json
from pathlib import Path

import pytest

from kvtier.tools.bench.options import ModelShape, PacedSetup
from kvtier.tools.bench.systems import paced_engines

RETENTION = "--prefix-cache-retention-interval"


def engine(name, shape, folder):
    """The command and the model's config, of an engine that is not started."""
    make = paced_engines(PacedSetup(shape=shape), folder, longest=1000, total=100_000)
    command = make(name, folder / "log", None, {}).command
    return command, json.loads(Path(command[2], "config.json").read_text())


@pytest.mark.parametrize(("name", "repeats"), [("kvtier", 6), ("floor", 1)])
def test_gemma3_has_five_sliding_layers_to_each_full_one(tmp_path, name, repeats):
    _, config = engine(name, ModelShape.GEMMA3, tmp_path)
    assert config["layer_types"] == (["sliding_attention"] * 5 + ["full_attention"]) * repeats
    assert config["num_hidden_layers"] == 6 * repeats


def test_only_the_floor_keeps_every_window(tmp_path):
    command, _ = engine("floor", ModelShape.GEMMA3, tmp_path)
    assert RETENTION in command
    flag = command.index("--kv-cache-memory-bytes")
    assert int(command[flag + 1]) > 100_000 * 6 * 512
    assert RETENTION not in engine("kvtier", ModelShape.GEMMA3, tmp_path)[0]


def test_the_dense_floor_has_one_layer_and_no_windows(tmp_path):
    command, config = engine("floor", ModelShape.DENSE, tmp_path)
    assert RETENTION not in command
    assert (config["model_type"], config["num_hidden_layers"]) == ("llama", 1)
