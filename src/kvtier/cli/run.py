import logging
import os
import signal
import uuid
from typing import Annotated

import msgspec
import typer

from kvtier.cli.flags import Flags, with_settings
from kvtier.engine.autostart import with_socket
from kvtier.engine.embedded import ServerKind, attach, unapplied_limits, waiting_notice
from kvtier.errors import UserError
from kvtier.protocol.client import is_served
from kvtier.settings import to_environment
from kvtier.tools.engine_flags import locate
from kvtier.tools.launch import plan_launch

log = logging.getLogger(__name__)


@with_settings(without=("autostart",))
def run(
    command: Annotated[
        list[str], typer.Argument(metavar="-- vllm serve MODEL ... | sglang serve MODEL ...")
    ],
    flags: Flags,
) -> None:
    """Run vLLM or SGLang with the cache. A server that it starts ends with its last engine."""
    program = locate(command[0])
    launch = plan_launch(flags, command)
    settings = launch.set_up.log()
    settings = with_socket(msgspec.structs.replace(settings, autostart=True), uuid.uuid4().hex)
    attachment = attach(settings)
    attachment.keep_across_exec()  # the connectors attach only once the model has loaded
    if attachment.kind is ServerKind.STANDALONE:
        settings = msgspec.structs.replace(settings, autostart=False)
        assert settings.socket is not None
        if not is_served(settings.socket):
            log.warning("%s", waiting_notice(settings.socket))
    for notice in unapplied_limits(settings):
        log.warning("%s", notice)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        # Becoming the engine leaves signals and the exit code exactly as they would be without us.
        # Settings travel as variables because engines log their arguments.
        os.execve(program, launch.arguments, launch.environ | to_environment(settings))
    except OSError as error:
        raise UserError(f"Cannot run {program!r}: {error.strerror}") from None
