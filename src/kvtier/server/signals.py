"""No signal that can be caught ends the server in silence."""

import asyncio
import faulthandler
import logging
import os
import signal
import sys

log = logging.getLogger(__name__)

_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, signal.SIGXCPU)
# By default these end a process too. Closed terminals, log rotation and reloads send some.
_IGNORED = (
    signal.SIGHUP,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
    signal.SIGVTALRM,
    signal.SIGPROF,
    signal.SIGIO,
    signal.SIGPWR,
    signal.SIGSTKFLT,
    *range(signal.SIGRTMIN, signal.SIGRTMAX + 1),
)


def handle_during_start(loop: asyncio.AbstractEventLoop) -> None:
    """A start may keep the loop busy for long, and has nothing to save, so a stop is immediate."""
    if sys.stderr is not None:
        faulthandler.enable()
        for crash in (signal.SIGSYS, signal.SIGTRAP):
            faulthandler.register(crash, chain=True)
    for number in _IGNORED:
        loop.add_signal_handler(number, _ignore, number)
    for number in _STOPPING:
        signal.signal(number, _abandon_start)


def stop_event() -> asyncio.Event:
    """From now on, a signal to stop sets this event."""
    stop = asyncio.Event()
    for number in _STOPPING:
        asyncio.get_running_loop().add_signal_handler(number, _stop, number, stop)
    return stop


def _ignore(number: int) -> None:
    log.warning(
        "Ignoring %s. SIGTERM stops the server, and `kvtier set` changes its limits", _name(number)
    )


def _stop(number: int, stop: asyncio.Event) -> None:
    log.info("Stopping on %s", _name(number))
    stop.set()


def _abandon_start(number: int, _frame: object) -> None:
    log.info("Stopping on %s, before it was ready", _name(number))
    os._exit(0)


def _name(number: int) -> str:
    if number >= signal.SIGRTMIN:
        return f"signal {number}"
    return signal.Signals(number).name
