"""An engine's command without its keys and tokens, for a report."""

import re
from collections.abc import Sequence

from kvtier.tools.engine_flags import flag_of

HIDDEN = "(set)"
_SECRET_FLAGS = ("--api-key", "--hf-token")
_SECRET_VARIABLE = re.compile(r"\w*(KEY|TOKEN|SECRET|PASSWORD)(_\w*)?=(?P<value>.+)", re.S)
_SECRET_INSIDE = re.compile(
    r"""secret|password|(access|api).key|\.token$|(token|key|sig|credentials?)["']?\s*[:=]"""
    r"|://[^/\s]*@",
    re.I,
)


def without_secrets(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """The words as they may be shown, and the secrets that were in them."""
    shown, hidden, under_secret_flag = [], [], False
    for word in words:
        name, value = "", word
        if word.startswith("-"):
            under_secret_flag = _is_secret_flag(word)
            flag, equals, value = word.partition("=")
            name = flag + equals
        elif not under_secret_flag and (variable := _SECRET_VARIABLE.fullmatch(word)):
            value = variable["value"]
            name = word.removesuffix(value)
        if value and (
            under_secret_flag or _SECRET_VARIABLE.fullmatch(word) or _SECRET_INSIDE.search(value)
        ):
            hidden.append(value)
            value = HIDDEN
        shown.append(name + value)
    return shown, hidden


def _is_secret_flag(word: str) -> bool:
    """vLLM also takes a flag's first letters, and keys of a JSON value after dots."""
    flag = flag_of(word)
    abbreviates = len(flag) > 5 and any(secret.startswith(flag) for secret in _SECRET_FLAGS)
    return abbreviates or bool(_SECRET_INSIDE.search(word.partition("=")[0]))
