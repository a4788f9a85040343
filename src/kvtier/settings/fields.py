"""Every setting, with its type, its default and its help."""

from typing import Annotated, Literal, get_type_hints

from msgspec import Meta, Struct

DEFAULT_HTTP_PORT = 6880

Size = Annotated[int, Meta(ge=4096, title="SIZE")]
Text = Annotated[str, Meta(min_length=1, max_length=4096)]
Seconds = Annotated[float, Meta(gt=0, le=10**9)]
Port = Annotated[int, Meta(ge=0, le=65535)]


def _help(text: str) -> Meta:
    return Meta(description=text)


class Settings(Struct, frozen=True, kw_only=True):
    ram: Annotated[
        Size | None,
        _help("RAM for the whole node, like 50GB or 40%. Default: a quarter of what is available."),
    ] = None
    disk: Annotated[
        tuple[Text, ...], _help("Directory for the disk tier. Repeat it to add bandwidth.")
    ] = ()
    disk_size: Annotated[
        Size | None, _help("Quota for all disks together. Default: half of the free space.")
    ] = None
    disk_placement: Annotated[
        Literal["stripe", "prefix"],
        _help("stripe reads a prompt from all disks at once; prefix keeps it on one."),
    ] = "stripe"
    disk_write_budget: Annotated[
        Size | None, _help("Most bytes written to disk per day, spent on the likeliest chunks.")
    ] = None
    disk_bandwidth: Annotated[
        Size | None, _help("Most bytes per second read from and written to each disk.")
    ] = None
    disk_direct: Annotated[bool, _help("Use O_DIRECT where the file system allows it.")] = True
    write_back: Annotated[
        bool, _help("With no disk, RAM gives up what a device holds, until the device evicts it.")
    ] = True
    ram_quota: Annotated[
        tuple[Text, ...], _help("Most RAM for each tenant: SIZE, or ID=SIZE for one. Repeat it.")
    ] = ()
    disk_quota: Annotated[
        tuple[Text, ...], _help("Most disk for each tenant: SIZE, or ID=SIZE for one. Repeat it.")
    ] = ()
    retain_quota: Annotated[
        tuple[Text, ...], _help("Most that a tenant's hints retain. Default: half of its share.")
    ] = ()
    max_age: Annotated[
        Annotated[float, Meta(ge=1, le=10**9)] | None,
        _help("Time after which no tier serves or keeps a chunk, like 24h."),
    ] = None
    remote: Annotated[
        Text | None,
        _help("Shared store: a mooncake://, file://, valkey://, redis:// or s3:// URL."),
    ] = None
    remote_size: Annotated[
        Size | None, _help("Size of a file:// remote, for all nodes together.")
    ] = None
    remote_lend: Annotated[
        Size | None, _help("RAM that this node lends to a mooncake:// remote, beside the pool.")
    ] = None
    remote_ttl: Annotated[Seconds, _help("Time until an unused Valkey entry expires.")] = 86400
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
        _help("Time that a stuck read, copy, lookup or hand-off may hold a request up."),
    ] = 5
    autostart: Annotated[
        bool | None, _help("Whether the connector starts a server. Default: if no socket is set.")
    ] = None
    start_timeout: Annotated[
        Seconds, _help("Time that the connector waits for a server that it starts.")
    ] = 300
    weights_id: Annotated[
        Text | None, _help("Identity of the model's weights. Default: read from their files.")
    ] = None
    copy_path: Annotated[
        Literal["auto", "batch", "kernel", "plain"],
        _help("How KV is copied: batch, kernel, plain, or auto for the fastest exact one."),
    ] = "auto"
    prefill_speed: Annotated[
        Annotated[float, Meta(ge=0.001, le=10**9)] | None,
        _help("Tokens per second that a wait for KV is weighed against. Default: measured."),
    ] = None


FIELD_TYPES = get_type_hints(Settings, include_extras=True)
SIZE_FIELDS = frozenset(name for name, kind in FIELD_TYPES.items() if "'SIZE'" in repr(kind))
TIME_FIELDS = ("max_age", "remote_ttl", "timeout", "start_timeout")
SWITCH_FIELDS = ("disk_direct", "write_back", "autostart")
CONNECTOR_ONLY = ("autostart", "start_timeout", "weights_id", "copy_path", "prefill_speed")
QUOTA_FIELDS = ("ram_quota", "disk_quota", "retain_quota")
LIST_FIELDS = ("disk", *QUOTA_FIELDS)
LIVE_FIELDS = ("disk_size", "disk_write_budget", *QUOTA_FIELDS)  # they can change while it serves
