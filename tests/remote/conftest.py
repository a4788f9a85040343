import itertools
import tempfile
from contextlib import ExitStack, closing, nullcontext
from pathlib import Path

import pytest

from kvtier.backends.pool import Pool
from kvtier.backends.remote import open_remote
from tests.remote.nodes import PASSWORD, Node, settings_of
from tests.support.stores import S3, Cluster, Directory, Mooncake, Mount, Valkey

KINDS = {
    "valkey": Valkey,
    "password": lambda folder: Valkey(folder, PASSWORD),
    "tls": lambda folder: Valkey(folder, PASSWORD, tls=True),
    "cluster": Cluster,
    "tls-cluster": lambda folder: Cluster(folder, PASSWORD, tls=True),
    "s3": S3,
    "mooncake": Mooncake,
    "directory": Directory,
    "mount": Mount,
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
    for name, value in store.env.items():
        monkeypatch.setenv(name, value)
    with store.network.entered() if store.network else nullcontext():
        for name in store.names():
            store.delete(name)
        yield store


@pytest.fixture
def backend(store):
    """Opens the store's back end with these settings, on a pool of its own."""
    with ExitStack() as stack:

        def open_backend(url=store.url, **settings):
            backend = stack.enter_context(closing(open_remote(settings_of(url, **settings))))
            pool = stack.enter_context(closing(Pool(16 << 20)))
            backend.attach(pool.fd, pool.view)
            backend.pool = pool.view
            return backend

        yield open_backend


@pytest.fixture
def node(store):
    """Starts a server on the store, with a stand-in engine."""
    numbers = itertools.count()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        yield lambda *flags, url=store.url: Node(
            stack, Path(folder, str(next(numbers))), "--remote", url, *flags, env=store.env
        )


@pytest.fixture
def lending_node(store, node):
    """The master would send the next test's writes to it once it is gone, so that ends too."""
    yield lambda size, **options: node("--remote-lend", size, **options)
    store.kill()
