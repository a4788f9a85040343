"""Reads a trace in Mooncake's format: one JSON object for each request, one to a line."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import msgspec
from xxhash import xxh3_128_digest

from kvtier.errors import UserError
from kvtier.protocol import Stop
from kvtier.tools.simulate.endings import Endings

_EXAMPLE = '{"timestamp": 0, "input_length": 1024, "hash_ids": [0, 1]}'
# gzip packs a thousand to one, so the size of the file bounds none of these.
_MOST_LINE_CHARACTERS = 2**24
_MOST_CHARACTERS = 2**30
_MOST_LINES = 2_000_000
_MOST_HASH_IDS = 30_000_000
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


def read_trace(path: Path) -> list[Request]:
    """The requests in order of time. The file may be gzipped."""
    lines = _read_within_limits(path)
    if not lines:
        raise UserError(f"{path} has no requests: record some with `kvtier serve --record FILE`")
    endings = Endings()
    requests = [_request(line, number, endings) for number, line in lines.items()]
    endings.warn_of_unknown(path)
    return sorted(requests, key=lambda request: request.time)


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


def _request(line: _Line, number: int, endings: Endings) -> Request:
    # Chained and hashed like the server's keys: each names a whole prefix, and looks random.
    keys, key = [], str(line.block_tokens).encode()
    for hash_id in line.hash_ids[: line.input_length // line.block_tokens]:
        key = xxh3_128_digest(key + f":{hash_id}".encode())
        keys.append(key)
    ending = endings.output_tokens(line.output_length, number), endings.stop(line.stop, number)
    return Request(line.timestamp / 1000, line.input_length, line.block_tokens, keys, *ending)
