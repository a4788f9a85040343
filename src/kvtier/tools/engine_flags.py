"""Reading a user's vLLM or SGLang command line, for `kvtier run` and `kvtier bench`."""

import os
import re
import shutil
import sys
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

from kvtier.errors import UserError
from kvtier.settings.files import read_yaml
from kvtier.settings.given import as_flag

CONNECTOR_FLAG = "--kv-transfer-config"


def locate(program: str) -> str:
    """The program on PATH, or else the one installed beside this Python."""
    search = os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])
    if path := shutil.which(program, path=search):
        return path
    raise UserError(f"Cannot find {program!r}: install it, or give its full path")


def flag_of(word: str) -> str:
    """`--a-b` for `--a_b`, `--a-b=1` and `--a-b.key`, and nothing for a word that is no flag."""
    return re.split("[=.]", word)[0].replace("_", "-") if word.startswith("-") else ""


def values(command: Sequence[str], flag: str) -> list[str] | None:
    """What follows the flag's last use, which is the one that counts. None if it is not used."""
    for index in reversed(range(len(command))):
        if flag_of(command[index]) == flag:
            _, equals, value = command[index].partition("=")
            following = takewhile(lambda word: not word.startswith("-"), command[index + 1 :])
            return [value] if equals else list(following)
    return None


def in_config_file(command: Sequence[str]) -> dict[str, Any]:
    """What the command's YAML file sets, by flag. The engine itself reports one that is missing."""
    paths = values(command, "--config")
    if not paths or not os.path.isfile(paths[0]):
        return {}
    found = {}
    for key, value in read_yaml(paths[0]).items():
        name, dot, rest = str(key).partition(".")
        if value is not None and value is not False:
            found[as_flag(name) + dot + rest] = value
    return found


def config_file_with(command: Sequence[str], flag: str) -> str | None:
    """The path of the command's YAML file, if that sets the flag."""
    paths = values(command, "--config")
    return paths[0] if paths and flag in map(flag_of, in_config_file(command)) else None


def value_of(command: Sequence[str], *spellings: str) -> Any:
    """A flag's one value, from the command or else from its YAML file. None if it has none."""
    for flag in spellings:
        if given := values(command, flag):
            return given[0]
    in_file = in_config_file(command)
    return next((in_file[flag] for flag in spellings if flag in in_file), None)


def count_of(command: Sequence[str], *spellings: str) -> int | None:
    """The same for a whole number above 0. The engine itself reports any other value."""
    text = str(value_of(command, *spellings))
    return int(text) if re.fullmatch("[1-9][0-9]{0,5}", text) else None


def place_of(flag: str, command: Sequence[str]) -> str | None:
    """Where the flag is set, for a message."""
    if values(command, flag) is not None:
        return "the command"
    path = config_file_with(command, flag)
    return path and repr(path)
