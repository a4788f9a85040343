from typing import Annotated

import typer

from kvtier.cli.flags import CONNECTOR_ONLY, with_settings
from kvtier.cli.run import wired, with_connector_keys
from kvtier.settings import Settings


@with_settings(without=tuple(name for name in CONNECTOR_ONLY if name != "copy_path"))
def doctor(
    settings: Settings,
    command: Annotated[list[str] | None, typer.Argument(metavar="-- vllm serve MODEL")] = None,
) -> None:
    """Check this machine for the flags of serve. Exit with status 1 if a check fails.

    With a vLLM or SGLang command, also check that its model is served, and count the tokens that
    the tiers hold. No weights are loaded.
    """
    from kvtier.tools.doctor import examine

    arguments = wired(command) if command else []
    if arguments:
        settings = with_connector_keys(settings, arguments)
    failed = False
    for subject, finding in examine(settings, arguments):
        print(f"{finding.level:4}  {subject:10}  {finding.text}", flush=True)
        if finding.advice:
            print(f"{'':18}{finding.advice}")
        failed |= finding.level == "FAIL"
    raise typer.Exit(1 if failed else 0)
