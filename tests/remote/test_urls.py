"""Remote URLs as people type them. No test here makes a request."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvtier.backends import remote
from kvtier.backends.mooncake import Master, parse_url
from kvtier.errors import UserError
from kvtier.settings import describe, load_settings, remote_directory


def opened(url, **others):
    return remote.open_remote(load_settings({"remote": url, **others}, {}))


@pytest.mark.parametrize(
    ("url", "others", "advice"),
    [
        ("valkey://127.0.0.1?prefx=a", {}, "'prefix'"),
        ("valkey://127.0.0.1/team", {}, r"\?prefix=NAME"),
        ("valkey://127.0.0.1?ssl_ca_certs=ca.pem", {}, "valkeys://"),
        ("valkeys://127.0.0.1?ssl_cert_reqs=no", {}, "required or none"),
        ("valkey://127.0.0.1", {"remote_size": "1TB"}, "is for a file://"),
        ("valkey://127.0.0.1", {"remote_lend": "1GB"}, "is for a mooncake://"),
        ("s3://bucket?endpont=http://127.0.0.1", {}, "'endpoint'"),
        ("s3://bucket?endpoint=127.0.0.1:9000", {}, "http://"),
        ("s3://key:secret@bucket?endpoint=http://127.0.0.1", {}, "AWS_ACCESS_KEY_ID"),
        ("file:///mnt/kv", {}, "--remote-size"),
        ("file://mnt/kv", {"remote_size": "1TB"}, "three slashes"),
        ("file:kv", {"remote_size": "1TB"}, "three slashes"),
        ("file:///mnt/kv?size=1TB", {}, "no options"),
        ("/mnt/kv", {"remote_size": "1TB"}, "file:///mnt/kv"),
        ("mooncake://127.0.0.1", {"remote_size": "1TB"}, "--remote-lend"),
        ("mooncake://127.0.0.1", {"remote_lend": "1MB"}, "16MiB"),
        ("mooncakestore://127.0.0.1", {}, "mooncake://HOST:PORT"),
        (None, {"remote_lend": "1GB"}, "--remote"),
    ],
)
def test_a_mistake_gets_advice(url, others, advice):
    with pytest.raises(UserError, match=advice):
        opened(url, **others)


@pytest.mark.parametrize(
    ("query", "advice"),
    [
        ("/team", r"\?prefix=NAME"),
        ("?protocol=udp", "tcp or rdma"),
        ("?device=mlx5_0", "protocol=rdma"),
        ("?protocl=rdma", "'protocol'"),
        ("?rdma", "Unknown option 'rdma'"),
    ],
)
def test_a_mistake_in_mooncakes_options_gets_advice(query, advice):
    with pytest.raises(UserError, match=advice):
        parse_url("mooncake://127.0.0.1" + query)


def test_mooncakes_options():
    assert parse_url("Mooncake://Master/") == Master("master", 50051)
    url = "mooncake://[::1]:7?protocol=RDMA&device=mlx5_0,mlx5_1&address=::1&prefix=a"
    assert parse_url(url) == Master("::1", 7, "a", "rdma", "mlx5_0,mlx5_1", "::1")


@pytest.mark.parametrize(
    "url",
    [
        "file:///mnt/a b@c",
        "FILE:///mnt/a%20b@c/",
        "file:/mnt//a b@c",
        " file://localhost/mnt/a b@c\r\n",
    ],
)
def test_a_directory_however_it_is_typed(url):
    loaded = load_settings({"remote": url, "remote_size": "1 tb"}, {})
    assert remote_directory(loaded.remote) == "/mnt/a b@c"
    assert "/mnt/" in describe(loaded)["remote"]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.text("/.a %2F0?#@:", max_size=12))
def test_a_file_url_gives_an_absolute_path_or_advice(rest):
    try:
        assert remote_directory("file:" + rest).startswith("/")
    except UserError as error:
        assert "file://" in str(error)


@pytest.mark.parametrize("extra", ["valkey", "s3", "mooncake"])
def test_a_missing_extra_names_the_install_command(monkeypatch, extra):
    monkeypatch.setattr(remote, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=rf"pip install '\.\[{extra}\]'"):
        opened(f"{extra}://127.0.0.1")
