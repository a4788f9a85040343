"""Checks a machine and its settings. It only reads a running server's status, never its data."""

import functools
from collections.abc import Callable, Iterator, Sequence

from kvtier.errors import UserError
from kvtier.protocol.limits import shortage
from kvtier.settings import Settings
from kvtier.tools.doctor import copies, gpus, host, model, round_trip, tiers
from kvtier.tools.doctor.finding import Finding, fail

Check = Callable[[Settings], Iterator[Finding]]


def examine(settings: Settings, command: Sequence[str] = ()) -> Iterator[tuple[str, Finding]]:
    """`command` is an engine's command with kvtier in it, if there is one to check."""
    checks: list[tuple[str, Check]] = [
        ("memory", host.memory),
        ("huge pages", host.huge_pages),
        ("NUMA", host.numa),
        ("socket", host.socket),
        *host.engines(),
        ("allocator", functools.partial(host.allocator, command)),
        *[("disk", functools.partial(tiers.disk, directory)) for directory in settings.disk],
        ("remote", tiers.remote),
        ("GPU", gpus.check),
        ("copies", copies.check),
        ("round trip", round_trip.check),
    ]
    if command:
        checks.append(("model", functools.partial(model.check, command)))
    for subject, check in checks:
        try:
            for finding in check(settings):
                yield subject, finding
        except UserError as error:
            yield subject, fail(str(error), "")  # its message has the advice
        except (OSError, RuntimeError, ImportError, MemoryError) as error:
            text = shortage(error) or str(error)
            yield subject, fail(text, "Mend that, and run kvtier doctor again.")
