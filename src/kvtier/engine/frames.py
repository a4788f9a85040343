"""For what an engine passes to no hook, but has at hand in the call that leads to ours."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any


def locals_of(function: Callable[..., Any]) -> Mapping[str, Any]:
    """Those of its outermost call on this thread's stack. Empty if it is not running."""
    code, frame = inspect.unwrap(function).__code__, inspect.currentframe()
    found: Mapping[str, Any] = {}
    while frame is not None:
        if frame.f_code is code:
            found = frame.f_locals
        frame = frame.f_back
    return found
