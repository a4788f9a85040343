"""What the engines found when they checked their hits, in a file that outlives them."""

from pathlib import Path

import msgspec

TENANT_FIELD = "soak_tenant"  # of a request's vllm_xargs, as vLLM keeps the salt from its workers
_FILE = "verdicts.jsonl"


class Verdict(msgspec.Struct):
    """On one hit."""

    tenant: int
    tokens: int
    full_bytes: int = 0
    window_bytes: int = 0
    wrong_words: int = 0


def append_verdict(model: Path, verdict: Verdict) -> None:
    with (model / _FILE).open("ab") as file:
        file.write(msgspec.json.encode(verdict) + b"\n")


def read_verdicts(model: Path) -> list[Verdict]:
    path = model / _FILE
    return msgspec.json.Decoder(Verdict).decode_lines(path.read_bytes()) if path.exists() else []
