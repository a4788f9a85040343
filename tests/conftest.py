import atexit
import gc
import os
import sys
from itertools import groupby
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.support")

from kvtier.tools.harness.processes import _SETTINGS  # noqa: E402
from tests.support.servers import lab  # noqa: E402, F401

gc.set_threshold(50_000)  # with torch and vLLM loaded, the default costs a fifth of the time
_PATHS = [str(Path(__file__).parent / "support/startup"), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _PATHS))

# These run first, so that neither of the two workers is left with a long file at the end.
SLOW_FILES = (
    "test_newest_vllm.py",
    "test_real_model.py",
    "test_own_engine.py",
    "test_tools.py",
    "test_models.py",
    "test_beside_nixl.py",
    "test_embedded.py",
    "test_guides.py",
    "test_commands.py",
    "test_pythons.py",
    "test_make_gpu.py",
    "test_checkpoints.py",
    "test_machines.py",
    "test_deepseek_v4.py",
)


def _unset_settings():
    return {name: os.environ.pop(name) for name in list(os.environ) if name.startswith(_SETTINGS)}


def pytest_configure():
    _unset_settings()  # the user's own may name a production server's socket, disk or remote


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    from xdist.scheduler import LoadFileScheduling

    class Scheduling(LoadFileScheduling):
        """SGLang's tests stay in one worker, since each would start a parent for its engines."""

        def _split_scope(self, nodeid):
            return "sglang" if "e2e/sglang/" in nodeid else super()._split_scope(nodeid)

    return Scheduling(config, log) if config.getoption("dist") == "loadfile" else None


def pytest_collection_modifyitems(config, items):
    whole = tuple(config.getoption("whole"))
    for name in whole:
        if not any(item.nodeid.startswith(name) for item in items):
            raise pytest.UsageError(f"--whole={name} matches no test")
    if most := config.getoption("cases"):
        tests = groupby(items, key=lambda item: (item.path, item.originalname))
        items[:] = [case for _, cases in tests for case in _spread(list(cases), most, whole)]
    ranks = {name: rank for rank, name in enumerate(SLOW_FILES)}
    items.sort(key=lambda item: ranks.get(item.path.name, len(ranks)))


def _spread(cases, most, whole):
    if cases[0].nodeid.startswith(whole):
        return cases
    return cases[:: -(-len(cases) // most)]


def pytest_collection_finish():
    gc.freeze()  # what is imported by now stays, and no collection need go over it again
    atexit.register(gc.unfreeze)  # or Triton reports its objects as leaked


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    from tests.support.installs import Release

    return Release(tmp_path_factory.mktemp("release"))


@pytest.fixture(autouse=True)
def no_setting_was_left():
    """Or other tests would fail for it, and only if the same worker ran them."""
    yield
    left = _unset_settings()
    assert not left, f"this test left {left} in os.environ"


@pytest.fixture(autouse=True)
def no_driver_was_misused():
    yield
    if double := sys.modules.get("tests.support.late_gpu"):
        found, double.misuse[:] = list(double.misuse), []
        assert not found, found[0]


def pytest_addoption(parser):
    parser.addoption("--seeds", type=int, help="Run the seeded tests with this many seeds.")
    parser.addoption("--cases", type=int, help="Run at most this many of each test's cases.")
    parser.addoption("--whole", action="append", default=[], help="Spare these tests from --cases.")
