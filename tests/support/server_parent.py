"""The parent of forked cache servers, each of which would spend most of a second on imports."""

import kvtier.cli
import kvtier.server.main  # noqa: F401
from tests.support.forking import fork_for_each_order

fork_for_each_order()
