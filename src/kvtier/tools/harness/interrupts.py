"""Ctrl-C, SIGTERM and SIGHUP as one exception, which never cuts a clean-up short."""

import logging
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass
class _State:
    signals: list[int] = field(default_factory=list)
    holds: int = 0
    exiting: bool = False


_state = _State()


@contextmanager
def ending_on_signals() -> Iterator[None]:
    """The first signal raises SystemExit, so that every `with` block stops its processes."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        numbers.append(signal.SIGHUP)
    previous = {number: signal.signal(number, _on_signal) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            # One more Ctrl-C would only add a traceback to an exit that is under way.
            signal.signal(number, signal.SIG_IGN if _state.signals else handler)


@contextmanager
def held() -> Iterator[None]:
    """A signal that comes during this block takes effect at its end."""
    if threading.current_thread() is not threading.main_thread():
        yield  # handlers run in the main thread only
        return
    _state.holds += 1
    try:
        yield
    finally:
        _state.holds -= 1
        _exit_once()


def caught() -> int:
    """How many signals have come. A second one asks for haste."""
    return len(_state.signals)


def check() -> None:
    """Raise again, in case that the first exception was lost in a destructor."""
    if _state.signals:
        sys.exit(128 + _state.signals[0])


def _on_signal(number: int, _frame: object) -> None:
    _state.signals.append(number)
    _exit_once()


def _exit_once() -> None:
    if _state.signals and not _state.holds and not _state.exiting:
        _state.exiting = True
        # It would log a traceback for each task that is abandoned.
        logging.getLogger("asyncio").disabled = True
        check()
