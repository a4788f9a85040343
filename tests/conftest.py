import gc
import sys

import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support.servers import lab  # noqa: E402, F401

gc.set_threshold(50_000)  # with torch and vLLM loaded, the default costs a fifth of the time

# These run first, so that neither of the two workers is left with a long file at the end.
SLOW_FILES = (
    "test_newest_vllm.py",
    "test_real_model.py",
    "test_own_engine.py",
    "test_models.py",
    "test_beside_nixl.py",
    "test_embedded.py",
    "test_pythons.py",
    "test_make_gpu.py",
    "test_checkpoints.py",
    "test_machines.py",
    "test_deepseek_v4.py",
)


def pytest_collection_modifyitems(items):
    ranks = {name: rank for rank, name in enumerate(SLOW_FILES)}
    items.sort(key=lambda item: ranks.get(item.path.name, len(ranks)))


@pytest.fixture(autouse=True)
def no_driver_was_misused():
    yield
    if double := sys.modules.get("tests.support.late_gpu"):
        found, double.misuse[:] = list(double.misuse), []
        assert not found, found[0]


def pytest_addoption(parser):
    parser.addoption("--seeds", type=int, help="Run the seeded tests with this many seeds.")
