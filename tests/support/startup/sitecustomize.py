"""For the tests' child processes. Collecting garbage takes a quarter of an engine's short life."""

import gc
import sys


def _never_look_again(phase, _info):
    """An engine keeps what it imports, and yet goes over it all at its start and at its exit."""
    if phase == "stop" and "torch" in sys.modules and "pytest" not in sys.modules:
        gc.freeze()


gc.set_threshold(50_000)
gc.callbacks.append(_never_look_again)
