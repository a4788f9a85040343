"""Connections to Valkey or Redis, alone or as a cluster, whose nodes are all asked at once."""

import contextlib
import socket
import ssl
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import valkey
from valkey.exceptions import AskError, ClusterDownError

from kvtier.backends.threads import run_all

Command = tuple[Any, ...]  # its second word is its key
_threads = ThreadPoolExecutor(64, "kvtier-valkey")


class ValkeyClient:
    def __init__(self, url: str, host: str, tls: dict[str, str] | None, timeout: float) -> None:
        options: dict[str, Any] = {
            "connection_class": valkey.Connection if tls is None else _tls_connection(host, tls),
            "socket_timeout": timeout,
            "socket_connect_timeout": min(timeout, 1.0),
            "lib_name": None,  # each would cost a new connection a round trip
            "lib_version": None,
        }
        self.library: Any
        self.library = valkey.Valkey.from_url(url, **options)
        self.is_cluster = _is_cluster(self.library)
        if self.is_cluster:
            self.library.close()
            self.library = valkey.ValkeyCluster(url=url, cluster_error_retry_attempts=1, **options)
            nodes = map(self.library.get_valkey_connection, self.library.get_primaries())
            run_all(_threads, lambda node: node.ping(), nodes)

    def node_of(self, entry: bytes) -> Any:
        if self.is_cluster:
            return self.library.get_valkey_connection(self.library.get_node_from_key(entry))
        return self.library

    def on_each(self, entries: Iterable[bytes], work: Callable[[Any, list[int]], None]) -> None:
        """Calls `work` with each node, and the places in `entries` of those that it has."""
        places = defaultdict(list)
        for place, entry in enumerate(entries):
            places[self.node_of(entry)].append(place)
        if len(places) == 1:
            work(*places.popitem())
        else:
            run_all(_threads, lambda node: work(node, places[node]), places)

    def ask(self, commands: list[Command]) -> list[Any]:
        """The replies, after one round trip."""
        replies: list[Any] = [None] * len(commands)

        def ask_node(node: Any, places: list[int]) -> None:
            with borrowed(node) as connection:
                connection.send_packed_command(
                    connection.pack_commands(commands[n] for n in places)
                )
                for place in places:
                    replies[place] = reply_from(connection)

        self.on_each((command[1] for command in commands), ask_node)
        moved = [place for place, reply in enumerate(replies) if isinstance(reply, AskError)]
        for place in moved:  # MOVED too: the cluster is resharding
            replies[place] = self.library.execute_command(*commands[place])
        for reply in replies:
            if isinstance(reply, Exception):
                raise reply
        return replies


def reply_from(connection: Any) -> Any:
    """A refusal is given back, so that the replies after it are read and the connection is kept."""
    try:
        return connection.read_response()
    except ClusterDownError as error:
        raise ConnectionError(f"the cluster is down: {error}") from None
    except valkey.ResponseError as error:
        return error


@contextlib.contextmanager
def borrowed(node: Any) -> Iterator[Any]:
    connection = node.connection_pool.get_connection("")
    try:
        yield connection
    except BaseException:
        connection.disconnect()  # it may have replies unread
        raise
    finally:
        node.connection_pool.release(connection)


def _is_cluster(node: Any) -> bool:
    """No ACL can deny HELLO, but Redis 5 lacks it."""
    with borrowed(node) as connection:
        connection.send_command("HELLO", 2)
        reply = reply_from(connection)
    if isinstance(reply, list):
        return bool(reply[reply.index(b"mode") + 1] == b"cluster")
    return bool(node.info("cluster").get("cluster_enabled"))


def _tls_connection(host: str, options: dict[str, str]) -> type[valkey.Connection]:
    """The library's own checks no host name, and loads every authority for each connection."""
    context = ssl.create_default_context()
    if "ssl_ca_certs" in options:
        context.load_verify_locations(options["ssl_ca_certs"])
    if "ssl_certfile" in options:
        context.load_cert_chain(options["ssl_certfile"], options.get("ssl_keyfile"))
    context.check_hostname = options.get("ssl_cert_reqs", "required") == "required"
    if options.get("ssl_cert_reqs") == "none":
        context.verify_mode = ssl.CERT_NONE
    share_a_certificate = set()  # nodes that announce an address, which is not in it

    class TlsConnection(valkey.Connection):
        def _connect(self) -> socket.socket:
            if self.host not in share_a_certificate:
                try:
                    return self._connect_as(self.host)
                except ssl.SSLCertVerificationError:
                    if self.host == host:
                        raise
            connection = self._connect_as(host)
            share_a_certificate.add(self.host)
            return connection

        def _connect_as(self, name: str) -> socket.socket:
            with super()._connect() as plain:  # type: ignore[no-untyped-call]
                return context.wrap_socket(plain, server_hostname=name)

    return TlsConnection
