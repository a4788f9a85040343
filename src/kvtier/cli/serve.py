from kvtier.cli.flags import CONNECTOR_ONLY, with_settings
from kvtier.settings import Settings


@with_settings(without=CONNECTOR_ONLY)
def serve(settings: Settings) -> None:
    """Run the cache server for this node."""
    from kvtier.server import main

    main.serve(settings)
