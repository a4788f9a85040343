"""Reads a trace in Mooncake's format: one JSON object for each request, one to a line."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import msgspec
from xxhash import xxh3_128_digest

from kvtier.errors import UserError

_EXAMPLE = '{"timestamp": 0, "input_length": 1024, "hash_ids": [0, 1]}'


class Request(msgspec.Struct, frozen=True):
    time: float  # seconds
    prompt_tokens: int
    block_tokens: int
    keys: list[bytes]  # one for each whole block


class _Line(msgspec.Struct):
    timestamp: Annotated[float, msgspec.Meta(ge=-1e19, le=1e19)]
    input_length: Annotated[int, msgspec.Meta(ge=0, le=2**40)]
    hash_ids: list[int | str]
    block_tokens: Annotated[int, msgspec.Meta(gt=0, le=2**40)] = 512


def read_trace(path: Path) -> list[Request]:
    """The requests in order of time. The file may be gzipped."""
    requests = []
    for number, text in enumerate(_lines(path), start=1):
        # Joined files have a byte order mark at the start of each part.
        if text := text.lstrip("\ufeff").strip():
            try:
                requests.append(_parse(text))
            except (ValueError, RecursionError, msgspec.DecodeError) as error:
                raise UserError(
                    f"{path}, line {number}: {error}. Each line must be like {_EXAMPLE}"
                ) from None
    if not requests:
        raise UserError(f"{path} has no requests: record some with `kvtier serve --record FILE`")
    return sorted(requests, key=lambda request: request.time)


def _lines(path: Path) -> Iterator[str]:
    try:
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            wide = stream.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            with io.TextIOWrapper(stream, "utf-16" if wide else "utf-8", "replace") as text:
                yield from text
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is a damaged gzip file ({error}): copy it again") from None
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Give a trace file") from None


def _parse(text: str) -> Request:
    line = msgspec.json.decode(text, type=_Line, strict=False)
    whole_blocks = line.input_length // line.block_tokens
    if len(line.hash_ids) > whole_blocks + 1:
        raise ValueError(
            f"{len(line.hash_ids)} hash_ids are too many for {line.input_length} tokens in blocks "
            f'of {line.block_tokens}: add "block_tokens" with the size that the trace uses'
        )
    # Chained and hashed like the server's keys: each names a whole prefix, and looks random.
    keys, key = [], str(line.block_tokens).encode()
    for hash_id in line.hash_ids[:whole_blocks]:
        key = xxh3_128_digest(key + f":{hash_id}".encode())
        keys.append(key)
    return Request(line.timestamp / 1000, line.input_length, line.block_tokens, keys)
