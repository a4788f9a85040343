"""Checks of memory, the socket and the engines."""

import functools
import grp
import mmap
import os
import re
from collections.abc import Callable, Iterator, Sequence
from importlib import metadata
from pathlib import Path

import msgspec

from kvtier import __version__
from kvtier.backends import memory as machine
from kvtier.backends import numa as nodes
from kvtier.backends.pool import affordable_size
from kvtier.protocol import Command, client
from kvtier.protocol.mapping import map_pool
from kvtier.protocol.status import Status
from kvtier.settings import Settings
from kvtier.settings.paths import nearest_existing, runtime_socket
from kvtier.settings.sizes import format_size
from kvtier.tools import sglang_command, vllm_command
from kvtier.tools.doctor.finding import Finding, fail, ok, warn

RELEASES = {"vLLM": ((0, 32), (0, 35)), "SGLang": ((1, 0), (1, 0))}  # the oldest and the newest
_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/shmem_enabled")
_STATUS_SECONDS = 5
_MOST_OF_MEMORY = 0.9


def memory(settings: Settings) -> Iterator[Finding]:
    found = machine.measure()
    room = f"{found.limited_by} has {format_size(found.available)} of {format_size(found.limit)}"
    if client.is_served(_path(settings)) and (settings.ram or 0) < found.limit:
        yield ok(f"{room} left beside the running server")
        return
    size = affordable_size(settings.ram, settings.remote_lend or 0)
    text = f"{room} available, for a pool of {format_size(size)}"
    if size > found.available * _MOST_OF_MEMORY:
        yield warn(text, "Lower --ram: little is left for the index and the engine.")
    else:
        yield ok(text)


def huge_pages(settings: Settings) -> Iterator[Finding]:
    if not _HUGE_PAGES.exists():
        yield ok("this kernel offers none")
    elif re.search(r"\[(never|deny)\]", _HUGE_PAGES.read_text()):
        yield warn(
            "off for shared memory, so the pool is slower to touch and to page-lock",
            f"As root, run: echo advise > {_HUGE_PAGES}",
        )
    else:
        yield ok("on for shared memory")


def numa(settings: Settings) -> Iterator[Finding]:
    found = nodes.find()
    mapping, address = map_pool(-1, mmap.PAGESIZE)
    with mapping:
        refusal = nodes.place(address, len(mapping), found)
    if refusal:
        yield warn(*refusal)
    elif found.inherited:
        yield ok(f"the pool will follow the policy that this process was given: {found.inherited}")
    elif len(found.machine) < 2:
        yield ok("one node, which will hold the whole pool")
    else:
        how = "interleaved over" if len(found.pool) > 1 else "on"
        left_out = (
            (found.machine - found.allowed, "outside the cpuset"),
            (found.allowed - found.pool, "no CPUs"),
        )
        notes = (f"; not on {nodes.describe(some)} ({why})" for some, why in left_out if some)
        yield ok(f"the pool will be {how} {nodes.describe(found.pool)}{''.join(notes)}")


def socket(settings: Settings) -> Iterator[Finding]:
    path, group = _path(settings), settings.group
    if group and not group.isdecimal() and not _is_group(group):
        yield fail(f"there is no group {group!r}", "Create it, or give --group a group's id.")
    found = nearest_existing(path)
    if client.is_served(path):
        yield from _running_server(path)
    elif found == Path(path) and not found.is_socket():
        yield fail(f"{path} exists and is not a socket", "Give --socket another path.")
    elif found == Path(path) and not os.access(path, os.W_OK):
        yield fail(
            f"this user may not open {path}",
            "Run as the server's user, or start the server with a --group that this user is in.",
        )
    elif found == Path(path) or (found.is_dir() and os.access(found, os.W_OK | os.X_OK)):
        yield ok(f"no server runs at {path}, and one could")
    else:
        yield fail(f"a socket cannot be made under {found}", "Give --socket a path of your own.")


def allocator(command: Sequence[str], settings: Settings) -> Iterator[Finding]:
    conflict = vllm_command.allocator_conflict(command)
    if conflict and not sglang_command.starts_sglang(command):
        level = fail if command else warn
        yield level(conflict, "Unset that, or add --enable-cumem-allocator to vLLM's command.")


def engines() -> list[tuple[str, Callable[[Settings], Iterator[Finding]]]]:
    """A check for each engine that is installed, or one that says that none is."""
    found = {name: each.version for name in RELEASES for each in metadata.distributions(name=name)}
    checks = [(name, functools.partial(_release, name, found[name])) for name in found]
    return [*checks] or [("engine", _no_engine)]


def _no_engine(settings: Settings) -> Iterator[Finding]:
    yield warn(
        "neither vLLM nor SGLang is installed here, which is enough for a server",
        "Install kvtier in the engine's environment too, and run kvtier doctor there.",
    )


def _release(name: str, version: str, settings: Settings) -> Iterator[Finding]:
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    oldest, newest = (".".join(map(str, each)) for each in RELEASES[name])
    if release < RELEASES[name][0]:
        yield fail(f"{version} is too old", f"Install {name} {oldest} or later.")
    elif release > RELEASES[name][1]:
        yield warn(
            f"{version} is newer than any tested", f"Upgrade kvtier, or use {name} {newest}."
        )
    else:
        yield ok(version)


def status_at(path: str) -> Status:
    return msgspec.convert(client.ask(path, Command("status"), _STATUS_SECONDS), Status)


def _running_server(path: str) -> Iterator[Finding]:
    status = status_at(path)
    text = f"kvtier {status.version} answers at {path}, with {len(status.engines)} engine(s)"
    if status.version == __version__:
        yield ok(text)
    else:
        yield warn(text, f"Run the same version everywhere: this is {__version__}.")
    for queue in status.tiers.queues:
        if not queue.up:
            problem = f"it cannot use {queue.name}: {queue.last_error or 'no answer'}"
            yield fail(problem, "Mend that tier; the server then resumes by itself.")


def _path(settings: Settings) -> str:
    return settings.socket or runtime_socket()


def _is_group(name: str) -> bool:
    try:
        return bool(grp.getgrnam(name))
    except (KeyError, ValueError):
        return False
