from kvtier.cli.flags import Flags, with_settings
from kvtier.settings import Settings, set_up
from kvtier.settings.fields import CONNECTOR_ONLY
from kvtier.settings.foreign import default_server


@with_settings(without=CONNECTOR_ONLY)
def serve(flags: Flags) -> None:
    """Run the cache server for this node."""
    settings = set_up(flags).log()
    default_server.withdraw(settings)
    _serve(settings)


@with_settings(without=CONNECTOR_ONLY)
def server(flags: Flags) -> None:
    """The same, in the place of `lmcache server`."""
    settings = set_up(flags).log()
    default_server.announce(settings)
    _serve(settings)


def _serve(settings: Settings) -> None:
    from kvtier.server import main

    main.serve(settings)
