"""The user's command for an engine: whether it can be measured, and what in it is secret."""

import os
import re
import secrets
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from kvtier.errors import UserError
from kvtier.sglang.flags import CONFIG_FLAG, ENABLE_FLAG
from kvtier.tools import sglang_command, vllm_command
from kvtier.tools.engine_flags import (
    CONNECTOR_FLAG,
    config_file_with,
    locate,
    place_of,
    values,
)
from kvtier.tools.redaction import HIDDEN, without_secrets
from kvtier.tools.sglang_command import starts_sglang

DEVICE_FLAG = "--kv-cache-memory-bytes"
_HAS_A_CACHE = "the benchmark adds each cache itself"
_PLAIN_HTTP = "the benchmark asks the engine by plain HTTP on a loopback port"
_REFUSED = {
    CONNECTOR_FLAG: _HAS_A_CACHE,
    "--kv-offloading-size": _HAS_A_CACHE,
    ENABLE_FLAG: _HAS_A_CACHE,
    CONFIG_FLAG: _HAS_A_CACHE,
    "--enable-hierarchical-cache": _HAS_A_CACHE,
    "--admin-api-key": "the benchmark empties the device's cache, which would take that key",
    "--uds": _PLAIN_HTTP,
    "--ssl-keyfile": _PLAIN_HTTP,
    "--ssl-certfile": _PLAIN_HTTP,
    "--headless": _PLAIN_HTTP,
    "--grpc": _PLAIN_HTTP,
    "--disable-log-stats": "the benchmark reads the device's size from the engine's metrics",
}
# What these start is not our child, so we could neither reach it nor end it.
_ELSEWHERE = {"docker", "podman", "nerdctl", "kubectl", "ssh"}


@dataclass(frozen=True)
class Command:
    words: tuple[str, ...]  # as they are run
    shown: str  # as it was typed, without its secrets
    api_key: str | None
    secrets: tuple[str, ...]
    given: frozenset[str]  # the benchmark's own options that the user set

    def hide_secrets(self, text: str) -> str:
        """For what the engine prints or answers, which may repeat its arguments."""
        for secret in sorted(self.secrets, key=len, reverse=True):
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", HIDDEN, text)
        return text


def starts_engine(words: Sequence[str]) -> bool:
    return starts_sglang(words) or any(
        (os.path.basename(first), second) == ("vllm", "serve")
        or (first == "-m" and second.startswith("vllm."))
        for first, second in pairwise(words)
    )


def parse(words: Sequence[str], given: frozenset[str] = frozenset()) -> Command:
    _check_program(words)
    for flag, reason in _REFUSED.items():
        if place := place_of(flag, words):
            raise UserError(f"take {flag} out of {place}: {reason}")
    (_check_sglang if starts_sglang(words) else _check_vllm)(words, given)
    run = [locate(words[0]), *words[1:]]
    if values(words, "--api-key") is None and config_file_with(words, "--api-key"):
        # A flag overrides the file's key, which then need not be handled.
        run += ["--api-key", secrets.token_hex(16)]
    shown, hidden = without_secrets(words)
    hidden += [os.environ.get(name, "") for name in ("VLLM_API_KEY", "HF_TOKEN")]
    return Command(tuple(run), shlex.join(shown), _api_key(run), tuple(filter(None, hidden)), given)


def _check_program(words: Sequence[str]) -> None:
    names = [os.path.basename(word) for word in words]
    if ("kvtier", "run") in pairwise(names):
        raise UserError(f"take `kvtier run` and its flags out of the command: {_HAS_A_CACHE}")
    if not starts_engine(words):
        raise UserError("give the engine's own command after --, like: -- vllm serve MODEL")
    if variable := re.match(r"(\w+)=", words[0]):
        raise UserError(f"set {variable[1]} before `kvtier bench`: the engine inherits it")
    if _ELSEWHERE.intersection(names[:2]):
        raise UserError(
            "run `kvtier bench` where the engine runs, in the same container if it has one"
        )


def _check_sglang(words: Sequence[str], given: frozenset[str]) -> None:
    sglang_command.check(words)
    if "device" in given:
        raise UserError("SGLang's device is sized in tokens: give it --max-total-tokens instead")


def _check_vllm(words: Sequence[str], given: frozenset[str]) -> None:
    for flag in (DEVICE_FLAG, "--num-gpu-blocks-override"):
        if "device" in given and (place := place_of(flag, words)):
            raise UserError(f"--device and {flag} in {place} both size the device: give one")
    # vLLM would run without a cache, and then refuse every connector.
    if conflict := vllm_command.allocator_conflict(words):
        raise UserError(f"{conflict}: unset that, or add --enable-cumem-allocator to the command")


def _api_key(words: Sequence[str]) -> str | None:
    """The flag wins over the variable, as in vLLM. `env` may set that within the command."""
    variables = [word.partition("=")[2] for word in words if word.startswith("VLLM_API_KEY=")]
    keys = values(words, "--api-key") or variables[-1:] or [os.environ.get("VLLM_API_KEY", "")]
    if not (keys[0].isascii() and keys[0].isprintable()):
        raise UserError("the API key cannot go into an HTTP header: use printable ASCII")
    return keys[0] or None
