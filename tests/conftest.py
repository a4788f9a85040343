from tests.support.servers import lab  # noqa: F401


def pytest_addoption(parser):
    parser.addoption("--seeds", type=int, help="Run the seeded simulation with this many seeds.")
