import sys

import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support.servers import lab  # noqa: E402, F401


@pytest.fixture(autouse=True)
def no_driver_was_misused():
    yield
    if double := sys.modules.get("tests.support.late_gpu"):
        found, double.misuse[:] = list(double.misuse), []
        assert not found, found[0]


def pytest_addoption(parser):
    parser.addoption("--seeds", type=int, help="Run the seeded simulation with this many seeds.")
