"""Writes traffic as a Mooncake-format trace: hashes and lengths only."""

import contextlib
import logging
import os
import queue
import threading
import time

import msgspec

from kvtier.errors import UserError
from kvtier.protocol import Close, Lookup

log = logging.getLogger(__name__)

_MOST_UNWRITTEN_LINES = 4096
_ID_BYTES = 6  # so that an id is exact in any JSON reader


class Recorder:
    def __init__(self, path: str) -> None:
        try:
            self._fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        except OSError as error:
            raise UserError(
                f"Cannot record to {path!r}: {error.strerror}. Give --record a writable file."
            ) from None
        self._epoch = time.time() - time.monotonic()  # so that a restart continues the trace
        self._lines: queue.Queue[bytes] = queue.Queue(_MOST_UNWRITTEN_LINES)
        self._writer = threading.Thread(target=self._write, name="kvtier-record", daemon=True)
        self._writer.start()

    def add(self, arrived: float, lookup: Lookup, close: Close, chunk_tokens: int) -> None:
        prompt = lookup.prompt_tokens
        prefix_hashes = lookup.prefix_hashes[:-1] if lookup.tail_end else lookup.prefix_hashes
        prefix_hashes = prefix_hashes[: prompt // chunk_tokens]
        line = {
            "timestamp": round(1000 * (self._epoch + arrived)),
            "input_length": prompt,
            "output_length": close.output_tokens,
            "hash_ids": [int.from_bytes(prefix_hash[:_ID_BYTES]) for prefix_hash in prefix_hashes],
            "block_tokens": chunk_tokens,
        }
        if close.stop:
            line["stop"] = close.stop
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(msgspec.json.encode(line) + b"\n")

    def close(self) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put(b"", timeout=1)
        self._writer.join(timeout=1)

    def _write(self) -> None:
        try:
            while line := self._lines.get():
                os.write(self._fd, line)
        except OSError as error:
            log.warning("Recording has stopped: %s", error.strerror)
