"""Refuses an engine as soon as it has its flags. SGLang makes linkers only after the weights."""

import functools
from typing import Any

from sglang.srt.server_args import ServerArgs

from kvtier.errors import Refusal, UserError
from kvtier.sglang import flags


def install() -> None:
    """An engine without our linker is left as it is."""
    resolve = getattr(ServerArgs, "resolve_once", None)
    if resolve is None:  # another release: the linker says so, if it is asked for
        return

    @functools.wraps(resolve)
    def resolve_and_check(arguments: Any) -> None:
        config = getattr(arguments, "unified_cache_external_linker_config", None)
        if not flags.is_ours(config):
            resolve(arguments)
            return
        try:
            from kvtier.sglang import support

            support.check_flags(arguments)  # SGLang's own refusals come with a traceback
            resolve(arguments)
            support.check_engine(arguments)
        except UserError as error:
            raise Refusal(str(error)) from None

    ServerArgs.resolve_once = resolve_and_check
