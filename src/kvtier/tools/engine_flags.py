"""Reading a user's vLLM or SGLang command line, for `kvtier run` and `kvtier bench`."""

import os
import re
import shutil
import sys
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

from kvtier.errors import UserError

CONNECTOR_FLAG = "--kv-transfer-config"


def locate(program: str) -> str:
    """The program on PATH, or else the one installed beside this Python."""
    search = os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])
    if path := shutil.which(program, path=search):
        return path
    raise UserError(f"Cannot find {program!r}: install it, or give its full path")


def flag_of(word: str) -> str:
    """`--a-b` for `--a_b`, `--a-b=1` and `--a-b.key`, and nothing for a word that is no flag."""
    return re.split("[=.]", word)[0].replace("_", "-") if word.startswith("--") else ""


def values(command: Sequence[str], flag: str) -> list[str] | None:
    """What follows the flag's last use, which is the one that counts. None if it is not used."""
    for index in reversed(range(len(command))):
        if flag_of(command[index]) == flag:
            _, equals, value = command[index].partition("=")
            following = takewhile(lambda word: not word.startswith("-"), command[index + 1 :])
            return [value] if equals else list(following)
    return None


def config_file_with(command: Sequence[str], flag: str) -> str | None:
    """The path of the command's YAML file, if that sets the flag."""
    paths = values(command, "--config")
    if not paths or not os.path.isfile(paths[0]):
        return None
    try:
        text = Path(paths[0]).read_text(errors="replace")
    except OSError as error:
        raise UserError(f"Cannot read {paths[0]!r}: {error.strerror}") from None
    text = re.sub(r"(?m)(^|\s)#.*", "", text).replace("_", "-")
    key = rf"""(?<![\w-]){flag.removeprefix("--")}(\.\S*?)?["']?\s*:(?![ \t]*(?i:false|null)\b)"""
    return paths[0] if re.search(key, text) else None


def place_of(flag: str, command: Sequence[str]) -> str | None:
    """Where the flag is set, for a message."""
    if values(command, flag) is not None:
        return "the command"
    path = config_file_with(command, flag)
    return path and repr(path)
