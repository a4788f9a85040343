"""How a trace's turns ended, in the words of whichever API they were exported from."""

import contextlib
import logging
from pathlib import Path
from typing import Annotated

import msgspec

from kvtier.protocol import Stop

log = logging.getLogger(__name__)

_SPELLINGS: dict[Stop, tuple[str, ...]] = {
    "": ("", "unknown", "none", "null"),
    "tool_use": ("tool_use", "tool_calls", "tool_call", "function_call", "pause_turn"),
    "end_turn": ("end_turn", "stop", "stop_sequence", "eos", "eos_token", "refusal"),
    "max_tokens": ("max_tokens", "length", "max_output_tokens", "model_context_window_exceeded"),
    "abort": ("abort", "aborted", "cancelled", "canceled", "error", "content_filter"),
}
_STOPS = {word: stop for stop, words in _SPELLINGS.items() for word in words}
_WORD = msgspec.json.Decoder(str | None)
# A float, as exports write 7.0 for 7, which msgspec 0.18 does not take for an int.
_COUNT = msgspec.json.Decoder(
    Annotated[float, msgspec.Meta(ge=0, le=2**40, multiple_of=1)] | None, strict=False
)
_UNREADABLE = (KeyError, ValueError, msgspec.DecodeError)
_SHOWN_BYTES = 40


class Endings:
    """Reads the two optional fields. A value that it does not know counts as absent."""

    def __init__(self) -> None:
        self._unknown = 0
        self._first = ""

    def stop(self, raw: msgspec.Raw, line: int) -> Stop:
        with contextlib.suppress(*_UNREADABLE):
            return _STOPS[(_WORD.decode(raw) or "").strip().lower().replace("-", "_")]
        self._note("stop", raw, line)
        return ""

    def output_tokens(self, raw: msgspec.Raw, line: int) -> int:
        with contextlib.suppress(*_UNREADABLE):
            return int(_COUNT.decode(raw) or 0)
        self._note("output_length", raw, line)
        return 0

    def warn_of_unknown(self, path: Path) -> None:
        if self._unknown:
            log.warning(
                "%s: ignored %s unknown value(s), first %s. output_length is a count of tokens, "
                "and stop is one of %s",
                path,
                f"{self._unknown:,}",
                self._first,
                ", ".join(filter(None, _SPELLINGS)),
            )

    def _note(self, field: str, raw: msgspec.Raw, line: int) -> None:
        if not self._unknown:
            value = bytes(raw)[:_SHOWN_BYTES].decode(errors="replace")
            self._first = f"{field} {value!a} on line {line}"
        self._unknown += 1
