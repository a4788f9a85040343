"""Prompts as token ids, which two requests share as far as they share their hashes."""

import os
from hashlib import shake_128

from kvtier.tools.simulate.trace import Request

# Plain characters in common vocabularies. None is special, or a part of a character: a model that
# answered in those would have its first token held back.
_IDS = range(40, 88)
_TO_IDS = bytes(_IDS[byte % len(_IDS)] for byte in range(256))


def scaled(tokens: int, scale: float) -> int:
    """The length of a prompt or an answer, neither of which can be empty."""
    return max(1, round(tokens * scale))


class Prompts:
    """Each instance has other tokens, so that no cache holds them from an earlier run."""

    def __init__(self, scale: float) -> None:
        self._scale, self._salt = scale, os.urandom(16)

    def of(self, request: Request) -> list[int]:
        prompt = bytearray()
        for blocks, key in enumerate(request.keys, start=1):
            end = round(blocks * request.block_tokens * self._scale)
            prompt += shake_128(self._salt + key).digest(end - len(prompt))
        # No hash says what lies beyond the whole blocks, so it is shared with nothing.
        prompt += os.urandom(scaled(request.prompt_tokens, self._scale) - len(prompt))
        return list(prompt.translate(_TO_IDS))
