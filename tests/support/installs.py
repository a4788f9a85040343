"""kvtier as users install it, outside the checkout, beside an engine's packages."""

import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

from kvtier.tools.harness.processes import find_program

ROOT = Path(__file__).parents[2]
_SITE = f"lib/python3.{sys.version_info.minor}/site-packages"
_ENGINES = {"vllm": Path(sys.prefix), "sglang": ROOT / ".venv/sglang"}


def _uv(*words):
    subprocess.run([find_program("uv"), "--quiet", "--system-certs", *words], check=True)


class Release:
    """The working tree as an sdist, the wheel that is built from it, and a git repository.

    The sdist has what git does not ignore, so uncommitted changes count and history does not.
    """

    def __init__(self, folder):
        self._folder = folder
        _uv("build", "--python", sys.executable, "--out-dir", folder, ROOT)
        (self.sdist,), (self.wheel,) = folder.glob("*.tar.gz"), folder.glob("*.whl")

    def install(self, origin, engine):
        """Gives the `bin` of an environment that has kvtier from the "wheel" or from "git"."""
        home, theirs = self._folder / f"{engine}-{origin}", _ENGINES[engine]
        python = home / "bin/python"
        source = {"wheel": lambda: self.wheel, "git": self._git_url}[origin]()
        _uv("venv", "--python", theirs / "bin/python", home)
        _uv("pip", "install", "--python", python, "--no-deps", source)
        # Python reads no .pth file in a folder that one names, so the checkout stays off the path.
        (home / _SITE / "engine.pth").write_text(f"{theirs / _SITE}\n")
        launcher = (theirs / "bin" / engine).read_text().replace(str(theirs), str(home))
        (home / "bin" / engine).write_text(launcher)
        (home / "bin" / engine).chmod(0o755)

        script = "import sys, kvtier; print(kvtier.__file__, *sys.path, sep='\\n')"
        found, *paths = subprocess.check_output([python, "-c", script], text=True).splitlines()
        assert Path(found).is_relative_to(home) and str(ROOT / "src") not in paths
        assert str(python) in launcher
        return home / "bin"

    def _git_url(self):
        tree = self._folder / self.sdist.name.removesuffix(".tar.gz")
        shutil.rmtree(tree, ignore_errors=True)
        with tarfile.open(self.sdist) as archive:
            archive.extractall(self._folder, filter="data")
        (tree / "PKG-INFO").unlink()
        git = ["git", "-C", tree, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for words in ("init --quiet", "add --all", "commit --quiet --no-gpg-sign --message=kvtier"):
            subprocess.run([*git, *words.split()], check=True)
        return f"git+{tree.as_uri()}"
