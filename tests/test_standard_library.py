"""What the standard library has depends on the release and on the build.

tests/test_pythons.py runs this on other builds, where code that needs vLLM cannot be run.
"""

import ast
import pkgutil
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def names_in(source):
    """Such as `os.fork`, whether it is imported or is reached through its module."""
    nodes, modules = list(ast.walk(ast.parse(source))), {}
    for node in nodes:
        if isinstance(node, ast.Import):
            modules |= {alias.asname or alias.name: alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
    yield from modules.values()
    for node in nodes:
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in modules:
            yield f"{modules[node.value.id]}.{node.attr}"


def missing_from(source):
    for name in sorted(set(names_in(source))):
        if name.partition(".")[0] in sys.stdlib_module_names:
            try:
                pkgutil.resolve_name(name)
            except (ImportError, AttributeError):
                yield name


def test_this_python_has_every_name_that_is_used():
    files = [path for top in ("src", "examples", "tests") for path in (ROOT / top).rglob("*.py")]
    assert not [(path, name) for path in files for name in missing_from(path.read_bytes())]


def test_a_missing_name_is_noticed():
    source = "import os as system; from fcntl import flock, absent; system.fork, system.absent"
    assert list(missing_from(source)) == ["fcntl.absent", "os.absent"]
