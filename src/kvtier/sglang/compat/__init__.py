"""All that reaches into SGLang beyond its linker's interface. `names.py` tries it at start."""

from kvtier.sglang.compat.names import lacking

try:
    from kvtier.sglang.compat import engine, hooks, models, requests
except ImportError as _error:
    raise lacking(f"a module ({_error})") from None

__all__ = ["engine", "hooks", "models", "requests"]
