"""What the sdist and the wheel hold. Engines run from them in test_embedded.py and in sglang/."""

import tarfile
import zipfile
from email import message_from_bytes

from kvtier import __version__
from tests.support.installs import ROOT


def files_under(folder):
    paths = (path for path in folder.rglob("*") if "__pycache__" not in path.parts)
    return {str(path.relative_to(folder)) for path in paths if path.is_file()}


def test_the_wheel_has_the_whole_source_its_licence_and_nothing_else(release):
    info = f"kvtier-{__version__}.dist-info"
    with zipfile.ZipFile(release.wheel) as wheel:
        names = set(wheel.namelist())
        metadata = message_from_bytes(wheel.read(f"{info}/METADATA"))
    assert {name for name in names if not name.startswith(info)} == files_under(ROOT / "src")
    assert f"{info}/licenses/LICENSE" in names and release.wheel.name.endswith("py3-none-any.whl")
    needs = metadata.get_all("Requires-Dist")
    assert not [need for need in needs if need.startswith(("torch", "vllm", "sglang"))]


def test_the_sdist_can_be_tested_and_has_no_environment_or_cache(release):
    with tarfile.open(release.sdist) as sdist:
        names = {name.partition("/")[2] for name in sdist.getnames()}
    for folder in ("tests", "scripts", "requirements", "docs", "examples", "deploy"):
        assert {f"{folder}/{name}" for name in files_under(ROOT / folder)} <= names
    assert {"Makefile", "README.md", "LICENSE"} <= names
    assert not [name for name in names if name.startswith(".venv") or "_cache/" in name]
