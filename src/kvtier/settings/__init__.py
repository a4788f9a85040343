"""Every setting, and the places that it may come from."""

import codecs
import difflib
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_type_hints
from urllib.parse import urlsplit

import msgspec
from msgspec import Meta, Struct

from kvtier.errors import UserError
from kvtier.settings import migration
from kvtier.settings.sizes import format_size, parse_size

ENV_PREFIX = "KVTIER_"
DEFAULT_HTTP_PORT = 6880
REMOTE_SCHEMES = ("valkey", "valkeys", "redis", "rediss", "s3")
_SOCKET_PATH_LIMIT = 107
_FILE_LIMIT = 1 << 20
# Kubernetes sets these for a Service named kvtier.
_SERVICE_LINK = re.compile(r"KVTIER_(\w+_)?(SERVICE_(HOST|PORT\w*)|PORT_\d+_\w+)")

Size = Annotated[int, Meta(ge=4096, title="SIZE")]
Text = Annotated[str, Meta(min_length=1, max_length=4096)]
Seconds = Annotated[float, Meta(gt=0, le=10**9)]
Port = Annotated[int, Meta(ge=0, le=65535)]


def _help(text: str) -> Meta:
    return Meta(description=text)


class Settings(Struct, frozen=True, kw_only=True):
    ram: Annotated[
        Size | None, _help("RAM for the whole node. Default: a quarter of what is available.")
    ] = None
    disk: Annotated[
        tuple[Text, ...], _help("Directory for the disk tier. Repeat it to add bandwidth.")
    ] = ()
    disk_size: Annotated[
        Size | None, _help("Quota for all disks together. Default: half of the free space.")
    ] = None
    disk_write_budget: Annotated[
        Size | None, _help("Most bytes written to disk per day, spent on the likeliest chunks.")
    ] = None
    disk_bandwidth: Annotated[
        Size | None, _help("Most bytes per second read from and written to each disk.")
    ] = None
    disk_direct: Annotated[bool, _help("Use O_DIRECT where the file system allows it.")] = True
    remote: Annotated[Text | None, _help("Shared store: a valkey://, redis:// or s3:// URL.")] = (
        None
    )
    remote_ttl: Annotated[Seconds, _help("Seconds until an unused Valkey entry expires.")] = 86400
    socket: Annotated[Text | None, _help("Unix socket that engines connect to.")] = None
    group: Annotated[Text | None, _help("Unix group that may use the socket and the files.")] = None
    http_host: Annotated[Text, _help("Address of the HTTP endpoints.")] = "127.0.0.1"
    http_port: Annotated[
        Port | None, _help("HTTP port; 0 takes a free one. Default: 6880, if that is free.")
    ] = None
    http_token: Annotated[
        Text | None, _help("Bearer token for all routes but /health and /metrics.")
    ] = None
    chunk_size: Annotated[
        Annotated[int, Meta(ge=16, le=16384)], _help("Tokens per chunk, rounded up to blocks.")
    ] = 256
    eviction_policy: Annotated[Literal["reuse", "lru"], _help("reuse or lru.")] = "reuse"
    record: Annotated[Text | None, _help("Append a trace for `kvtier simulate` to this file.")] = (
        None
    )
    instance_id: Annotated[Text | None, _help("Label added to every metric.")] = None
    timeout: Annotated[
        Seconds,
        _help("Seconds that a stuck read or copy, or a late hand-off, may hold a request up."),
    ] = 5
    autostart: Annotated[
        bool | None, _help("Whether the connector starts a server. Default: if no socket is set.")
    ] = None
    start_timeout: Annotated[
        Seconds, _help("Seconds that the connector waits for a server that it starts.")
    ] = 300
    weights_id: Annotated[
        Text | None, _help("Identity of the model's weights. Default: read from their files.")
    ] = None
    copy_path: Annotated[
        Literal["auto", "batch", "kernel", "plain"],
        _help("How KV is copied: batch, kernel, plain, or auto for the fastest exact one."),
    ] = "auto"


FIELD_TYPES = get_type_hints(Settings, include_extras=True)
SIZE_FIELDS = frozenset(name for name, kind in FIELD_TYPES.items() if "'SIZE'" in repr(kind))
_PATH_FIELDS = ("disk", "socket", "record")


def load_settings(given: Mapping[str, Any], environ: Mapping[str, str] = os.environ) -> Settings:
    """Later sources win: KVBM's variables, the TOML file, KVTIER_* variables, then `given`."""
    variables = _from_environment(environ)
    given = migration.translate_keys({_canonical(key): value for key, value in given.items()})
    file = given.pop("config", None) or variables.get("config")
    variables.pop("config", None)
    values: dict[str, Any] = {}
    for origin, layer in (
        ("DYN_KVBM_* variables", migration.from_kvbm(environ)),
        (f"the file {file!r}", _read_toml(Path(str(file))) if file else {}),
        ("KVTIER_* variables", variables),
        ("the flags or connector keys", given),
    ):
        values |= {name: _convert(name, value, origin) for name, value in layer.items()}
    return _checked(Settings(**values))


def describe(settings: Settings) -> dict[str, Any]:
    """The settings as they are shown in logs and status: without secrets."""
    shown = msgspec.structs.asdict(settings)
    shown |= {name: format_size(shown[name]) for name in SIZE_FIELDS if shown[name]}
    shown["remote"] = settings.remote and without_credentials(settings.remote)
    shown["http_token"] = settings.http_token and "(set)"
    return {name: value for name, value in shown.items() if value not in (None, ())}


def to_environment(settings: Settings) -> dict[str, str]:
    """Variables from which `load_settings` gives these settings again."""
    return {
        ENV_PREFIX + name.upper(): (
            ":".join(path.replace(":", r"\:") for path in value)
            if name == "disk"
            else f"{value}B"
            if name in SIZE_FIELDS
            else str(value)
        )
        for name, value in msgspec.structs.asdict(settings).items()
        if value not in (None, ())
    }


def without_credentials(url: str) -> str:
    scheme, _, rest = url.partition("://")
    return f"{scheme}://{rest.rpartition('@')[2].partition('?')[0]}"


def suggest(name: str, known: Iterable[str]) -> str:
    return difflib.get_close_matches(name, list(known), n=1, cutoff=0)[0]


def _canonical(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def _from_environment(environ: Mapping[str, str]) -> dict[str, Any]:
    known = {ENV_PREFIX + name.upper(): name for name in (*FIELD_TYPES, "config")}
    values: dict[str, Any] = {}
    for variable, value in environ.items():
        if not variable.startswith(ENV_PREFIX) or not value:
            continue
        if variable in known:
            values[known[variable]] = _split_paths(value) if known[variable] == "disk" else value
        elif not (_SERVICE_LINK.fullmatch(variable) or value.startswith("tcp://")):
            raise UserError(
                f"Unknown variable {variable}: did you mean {suggest(variable, known)}?"
            )
    return values


def _split_paths(text: str) -> list[str]:
    """As in PATH, except that a backslash keeps a colon."""
    return [path.replace(r"\:", ":") for path in re.split(r"(?<!\\):", text)]


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            raw = file.read(_FILE_LIMIT + 1)
        if len(raw) > _FILE_LIMIT:
            raise UserError("it is larger than 1 MiB")
        utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = raw.decode("utf-16" if utf16 else "utf-8-sig")
        table = tomllib.loads(re.sub(r"\r\n?", "\n", text))
    except OSError as error:
        raise UserError(f"Cannot read the settings file {str(path)!r}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"{str(path)!r} is not valid TOML: {error}. "
            'Save it as UTF-8, with lines like ram = "50GB".'
        ) from None
    return {_canonical(key): value for key, value in table.items()}


def _convert(name: str, value: Any, origin: str) -> Any:
    if name not in FIELD_TYPES:
        nearest = suggest(name[:80], FIELD_TYPES)
        raise UserError(f"Unknown setting {name[:80]!r} in {origin}: did you mean {nearest!r}?")
    try:
        if name in SIZE_FIELDS and value is not None:
            value = parse_size(str(value))
        elif name == "disk" and isinstance(value, str):
            value = [value]
        elif name in ("eviction_policy", "copy_path") and isinstance(value, str):
            value = value.strip().lower()
        value = msgspec.convert(value, FIELD_TYPES[name], strict=False)
        msgspec.json.encode(value)  # status and logs could not show it otherwise
    except UnicodeError:
        raise UserError(f"Bad {name} in {origin}: it is not UTF-8") from None
    except (UserError, msgspec.ValidationError) as error:
        purpose = FIELD_TYPES[name].__metadata__[-1].description
        raise UserError(f"Bad {name} in {origin}: {error}. ({purpose})") from None
    if name in _PATH_FIELDS and value:
        return tuple(map(_absolute, value)) if name == "disk" else _absolute(value)
    return value


def _absolute(path: str) -> str:
    if "\0" in path:
        raise UserError(f"{path!r} is not a path: remove the NUL character")
    return os.path.abspath(os.path.expanduser(path))


def _checked(settings: Settings) -> Settings:
    for name in ("disk_size", "disk_write_budget", "disk_bandwidth"):
        if getattr(settings, name) and not settings.disk:
            raise UserError(f"{name} is set but disk is not: name a directory with --disk DIR")
    if len(set(map(os.path.realpath, settings.disk))) < len(settings.disk):
        raise UserError("The same directory is given twice as disk: name each once")
    if settings.socket and len(os.fsencode(settings.socket)) > _SOCKET_PATH_LIMIT:
        raise UserError(f"The socket path is over {_SOCKET_PATH_LIMIT} bytes: choose a shorter one")
    if settings.remote and not _is_remote_url(settings.remote):
        raise UserError(
            "remote must look like valkey://HOST:PORT, valkeys://HOST:PORT (TLS), redis://HOST:PORT"
            " or s3://BUCKET/PREFIX, with special characters in a password percent-encoded"
        )
    return settings


def _is_remote_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        stray_password = "@" in parts.path + parts.query + parts.fragment
        located = bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return parts.scheme in REMOTE_SCHEMES and located and not stray_password
