import typer

from kvtier.cli.flags import CONNECTOR_ONLY, with_settings
from kvtier.settings import Settings


@with_settings(without=tuple(name for name in CONNECTOR_ONLY if name != "copy_path"))
def doctor(settings: Settings) -> None:
    """Check this machine for the flags of serve. Exit with status 1 if a check fails."""
    from kvtier.tools.doctor import examine

    failed = False
    for subject, finding in examine(settings):
        print(f"{finding.level:4}  {subject:10}  {finding.text}", flush=True)
        if finding.advice:
            print(f"{'':18}{finding.advice}")
        failed |= finding.level == "FAIL"
    raise typer.Exit(1 if failed else 0)
