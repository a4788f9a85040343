from typing import Annotated

import typer

from kvtier.cli.flags import Flags, with_settings
from kvtier.settings import FIELD_TYPES, set_up
from kvtier.tools.launch import plan_launch


@with_settings(without=("autostart",))
def doctor(
    flags: Flags,
    command: Annotated[list[str] | None, typer.Argument(metavar="-- vllm serve MODEL")] = None,
) -> None:
    """Show the set-up as kvtier understands it, and check this machine for it.

    With a vLLM or SGLang command, also check that its model is served, and count the tokens that
    the tiers hold. No weights are loaded. Exit with status 1 if a check fails. It also takes
    the flags of `lmcache server`.
    """
    from kvtier.tools.doctor import examine, understood

    launch = plan_launch(flags, command) if command else None
    found = launch.set_up if launch else set_up(flags)
    # Engines that name no server join one that is started as LMCache's is.
    serve = "server" if flags.keys() - {*FIELD_TYPES, "config"} else "serve"
    print(*understood.lines(found, launch, serve), "", sep="\n", flush=True)
    failed = False
    for subject, finding in examine(found.settings, launch.arguments if launch else []):
        print(f"{finding.level:4}  {subject:10}  {finding.text}", flush=True)
        if finding.advice:
            print(f"{'':18}{finding.advice}")
        failed |= finding.level == "FAIL"
    raise typer.Exit(1 if failed else 0)
