import itertools
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.remote.nodes import PASSWORD, Node
from tests.support.stores import S3, Cluster, Valkey

KINDS = {
    "valkey": Valkey,
    "password": lambda folder: Valkey(folder, PASSWORD),
    "tls": lambda folder: Valkey(folder, PASSWORD, tls=True),
    "cluster": Cluster,
    "tls-cluster": lambda folder: Cluster(folder, PASSWORD, tls=True),
    "s3": S3,
}


@pytest.fixture(scope="package")
def running():
    """Each kind of store is started once."""
    stores = {}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:

        def get(kind):
            if kind not in stores:
                stores[kind] = stack.enter_context(KINDS[kind](Path(folder, kind)))
            return stores[kind].start()

        yield get


@pytest.fixture
def store(request, running, monkeypatch):
    """An empty store: plain Valkey, unless the test is marked with `on`."""
    store = running(getattr(request, "param", "valkey"))
    for name in store.names():
        store.delete(name)
    for name, value in store.env.items():
        monkeypatch.setenv(name, value)
    return store


@pytest.fixture
def node(store):
    """Starts a server on the store, with a stand-in engine."""
    numbers = itertools.count()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        yield lambda *flags, url=store.url: Node(
            stack, Path(folder, str(next(numbers))), "--remote", url, *flags
        )
