"""Puts kvtier's socket and remote URL together from the parts that other caches give apart."""

import re
from typing import Any
from urllib.parse import quote, urlencode

from kvtier.errors import UserError
from kvtier.settings.paths import runtime_socket
from kvtier.settings.values import parse_switch

LMCACHE_PORT = 5555
_LOCAL_HOSTS = ("localhost", "127.0.0.1", "::1", "[::1]", "0.0.0.0", "::", "[::]", "*")


def socket(parts: dict[str, Any]) -> str:
    """The one that stands for a port of LMCache's server."""
    host, port = parts.get("host", "localhost"), parts.get("port", LMCACHE_PORT)
    if "address" in parts:
        first, *others = _items(parts["address"])
        if others:
            raise UserError(
                "lmcache.mp.server_urls names several servers. Run one kvtier server on each "
                "machine, and name only this machine's."
            )
        host, _, port = first.rpartition(":")
    if str(host).strip().lower().rpartition("://")[2] not in _LOCAL_HOSTS:
        raise UserError(
            f"The cache host {host!r} is not this machine. Run a kvtier server beside each "
            "engine, and share between machines with --remote: see docs/remote.md."
        )
    if not re.fullmatch("[0-9]{1,5}", str(port).strip()):
        raise UserError(f"{port!r} is not a port: give a number, like 6555")
    return runtime_socket(f"port-{int(port)}")


def remote(kind: str, scheme: str, rest: str, parts: dict[str, Any]) -> str:
    """`kind` is how our URL begins. The parts that it uses are taken out of `parts`."""
    if kind == "redis://":
        return _redis(scheme, rest, parts)
    if kind == "s3://":
        return _s3(rest, parts)
    if kind == "mooncake://":
        return _mooncake(rest, parts)
    if "," in rest:
        raise UserError("kvtier shares one directory: keep one")
    return "file:///" + quote(rest.partition("/")[2])  # LMCache does not use the host either


def _redis(scheme: str, rest: str, parts: dict[str, Any]) -> str:
    login, _, address = rest.rpartition("@")
    address = _items(address or parts.pop("address", ""))[0]  # one node names a cluster
    if "port" in parts and not rest:
        address += f":{parts.pop('port')}"
    if not login and parts.keys() & {"user", "password"}:
        login = ":".join(quote(str(parts.pop(name, "")), safe="") for name in ("user", "password"))
    if "database" in parts:
        address = f"{address.partition('/')[0]}/{parts.pop('database')}"
    is_encrypted = parse_switch(parts.pop("tls", False)) or scheme == "rediss"
    start = ("valkey" if scheme == "valkey" else "redis") + ("s" if is_encrypted else "")
    return f"{start}://{login and f'{login}@'}{address}{_options(parts, 'prefix')}"


def _mooncake(rest: str, parts: dict[str, Any]) -> str:
    master = str(parts.pop("address", rest)).rstrip("/")
    if "://" in master:
        raise UserError(
            "kvtier does not find Mooncake's master through etcd or the like: "
            "give master_server_address as HOST:PORT"
        )
    if "node" in parts:
        parts["address"] = str(parts.pop("node")).strip()
        if re.fullmatch(r"([^:]*|\[.*\]):[0-9]+", parts["address"]):
            raise UserError("kvtier's clients choose their own ports: drop local_hostname's")
    return f"mooncake://{master}{_options(parts, 'protocol', 'device', 'address')}"


def _s3(rest: str, parts: dict[str, Any]) -> str:
    if "bucket" in parts:  # vLLM's
        bucket, host = parts.pop("bucket"), str(parts.pop("endpoint", ""))
        transport = parts.pop("transport", "http")
    else:  # LMCache has the bucket in the host's name
        name = (rest or str(parts.pop("address", ""))).removeprefix("s3://").rstrip("/")
        if "/" in name or re.fullmatch(r"[0-9.:]+|\[.*|[^.]*:.*", name):
            raise UserError(
                "LMCache needs s3://BUCKET.HOST. For any other, set kvtier's own remote to "
                "s3://BUCKET/PREFIX?endpoint=URL"
            )
        on_aws = re.fullmatch(r"(.+)\.(s3[.-].+)", name)  # there, a bucket may have dots
        bucket, host = on_aws.groups() if on_aws else name.partition(".")[::2]
        transport = "https" if parse_switch(parts.pop("tls", True)) else "http"
    if host and not host.endswith(".amazonaws.com"):
        parts["endpoint"] = host if "://" in host else f"{transport}://{host}"
    path = f"{bucket}/{parts.pop('prefix', '')}".rstrip("/")
    return f"s3://{path}{_options(parts, 'endpoint', 'region')}"


def _options(parts: dict[str, Any], *names: str) -> str:
    query = urlencode({name: parts.pop(name) for name in names if name in parts}, safe=":/,")
    return query and f"?{query}"


def _items(value: Any) -> list[str]:
    items = value if isinstance(value, list) else str(value).split(",")
    return [str(item).strip() for item in items]
