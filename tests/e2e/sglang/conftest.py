import pytest

from tests.e2e.sglang.engines import BIN, ForkedSglang
from tests.support.serving import tiny_model


@pytest.fixture(scope="session", autouse=True)
def sglang_is_installed():
    assert (BIN / "sglang").exists(), "run scripts/sglang.sh, as `make test` does"


@pytest.fixture
def serve(server, folder, request):
    """Makes an engine for a tiny model of these settings, with an empty cache."""
    name = "".join(filter(str.isalnum, request.node.name))[:80]

    def start(model, *flags, **options):
        path = tiny_model(folder / name, **model)
        return ForkedSglang(path, server, *flags, log=folder / f"{name}.log", **options)

    server.clear()
    return start
