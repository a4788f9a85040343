"""Reads a trace in Mooncake's format: one JSON object for each request, one to a line."""

import gzip
import io
import json
import logging
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Annotated

import msgspec
from xxhash import xxh3_128_digest

from kvtier.errors import UserError
from kvtier.protocol import Stop
from kvtier.tools.simulate.endings import Endings
from kvtier.tools.simulate.times import PER_SECOND, TimeUnit, warn_unless_milliseconds

log = logging.getLogger(__name__)

_EXAMPLE = '{"timestamp": 0, "input_length": 1024, "hash_ids": [0, 1]}'
# gzip packs a thousand to one, so the size of the file bounds none of these.
_MOST_LINE_CHARACTERS = 2**24
_MOST_CHARACTERS = 2**30
_MOST_LINES = 2_000_000
_MOST_HASH_IDS = 30_000_000
_LEAST_HASHED_SHARE = 0.75
_ABSENT = msgspec.Raw(b"null")


class Request(msgspec.Struct, frozen=True):
    time: float  # seconds
    prompt_tokens: int
    block_tokens: int
    keys: list[bytes]  # one for each whole block
    output_tokens: int = 0
    stop: Stop = ""


class _Line(msgspec.Struct, gc=False):
    timestamp: Annotated[float, msgspec.Meta(ge=-1e19, le=1e19)]
    input_length: Annotated[int, msgspec.Meta(ge=0, le=2**40)]
    hash_ids: list[int | str]
    block_tokens: Annotated[int, msgspec.Meta(gt=0, le=2**40)] = 512
    # Whatever these hold, the line is still a request.
    output_length: msgspec.Raw = _ABSENT
    stop: msgspec.Raw = _ABSENT


def read_trace(path: Path, time_unit: TimeUnit | None = None) -> list[Request]:
    """The requests in order of time. The file may be gzipped."""
    lines = _read_within_limits(path)
    if not lines:
        raise UserError(f"{path} has no requests: record some with `kvtier serve --record FILE`")
    if time_unit is None:
        warn_unless_milliseconds(path, {number: line.timestamp for number, line in lines.items()})
    _warn_of_few_hashes(path, lines.values())
    endings, per_second = Endings(), PER_SECOND[time_unit or TimeUnit.MS]
    requests = [_request(line, number, endings, per_second) for number, line in lines.items()]
    endings.warn_of_unknown(path)
    return sorted(requests, key=lambda request: request.time)


def _warn_of_few_hashes(path: Path, lines: Collection[_Line]) -> None:
    """Blocks that are larger than the trace says would pass for prompts that are never reused."""
    blocks = sum(line.input_length // line.block_tokens for line in lines)
    hashes = sum(len(line.hash_ids) for line in lines)
    if hashes < _LEAST_HASHED_SHARE * blocks:
        log.warning(
            "%s has %s hash_ids for %s blocks, and the other blocks can never hit. "
            'If its blocks are larger, give their size as "block_tokens"',
            *(path, f"{hashes:,}", f"{blocks:,}"),
        )


def _read_within_limits(path: Path) -> dict[int, _Line]:
    """By number. It hashes nothing yet, so that a refusal comes soon and costs little memory."""
    lines = {}
    characters = hash_ids = 0
    for number, text in enumerate(_texts(path), start=1):
        if len(text) > _MOST_LINE_CHARACTERS:
            raise UserError(
                f"{path}, line {number} has more than {_MOST_LINE_CHARACTERS:,} characters. "
                f"Each line must be one request, like {_EXAMPLE}"
            )
        characters += len(text)
        _check_total(path, characters, _MOST_CHARACTERS, "characters")
        _check_total(path, number, _MOST_LINES, "lines")
        # Joined files have a byte order mark at the start of each part.
        text = text.lstrip("\ufeff").strip()
        if not text:
            continue
        try:
            lines[number] = _parse(text)
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            raise UserError(
                f"{path}, line {number}: {error}. Each line must be like {_EXAMPLE}"
            ) from None
        hash_ids += len(lines[number].hash_ids)
        _check_total(path, hash_ids, _MOST_HASH_IDS, "hash_ids")
    return lines


def _check_total(path: Path, count: int, most: int, what: str) -> None:
    if count > most:
        raise UserError(
            f"{path} has more than {most:,} {what}: replay a part of it, as from `head`"
        )


def _texts(path: Path) -> Iterator[str]:
    """Its lines. One that is too long is cut off just past the limit."""
    try:
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            encoding = json.detect_encoding(stream.peek(4))
            with io.TextIOWrapper(stream, encoding, "replace") as text:
                yield from iter(lambda: text.readline(_MOST_LINE_CHARACTERS + 1), "")
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is a damaged gzip file ({error}): copy it again") from None
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Give a trace file") from None


def _parse(text: str) -> _Line:
    line = msgspec.json.decode(text, type=_Line, strict=False)
    whole_blocks = line.input_length // line.block_tokens
    if len(line.hash_ids) > whole_blocks + 1:
        raise ValueError(
            f"{len(line.hash_ids)} hash_ids are too many for {line.input_length} tokens in blocks "
            f'of {line.block_tokens}: add "block_tokens" with the size that the trace uses'
        )
    line.output_length, line.stop = line.output_length.copy(), line.stop.copy()  # frees the text
    return line


def _request(line: _Line, number: int, endings: Endings, per_second: int) -> Request:
    # Chained and hashed like the server's keys: each names a whole prefix, and looks random.
    keys, key = [], str(line.block_tokens).encode()
    for hash_id in line.hash_ids[: line.input_length // line.block_tokens]:
        key = xxh3_128_digest(key + f":{hash_id}".encode())
        keys.append(key)
    ending = endings.output_tokens(line.output_length, number), endings.stop(line.stop, number)
    seconds = line.timestamp / per_second
    return Request(seconds, line.input_length, line.block_tokens, keys, *ending)
