import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support.servers import lab  # noqa: E402, F401


def pytest_addoption(parser):
    parser.addoption("--seeds", type=int, help="Run the seeded simulation with this many seeds.")
