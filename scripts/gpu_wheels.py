"""`make gpu-wheels`: gathers what `make gpu` needs on a host that has torch and no network."""

import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def main(host: str) -> None:
    if not (match := re.fullmatch(r"(3\.\d+)-(x86_64|aarch64)", host)):
        sys.exit(f"FOR names the host's Python and processor, like 3.12-x86_64, not {host!r}")
    python, processor = match.groups()
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    # The host's own numpy is the one that its torch and numba were chosen for.
    needed = [each for each in [*needed, "pytest"] if not each.startswith("numpy")]
    folder = ROOT / ".wheels" / host
    shutil.rmtree(folder, ignore_errors=True)  # it must hold one version of each
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
    command += ["--python-version", python, "--dest", str(folder)]
    command += [f"--platform={tag}_{processor}" for tag in ("manylinux2014", "manylinux_2_28")]
    if subprocess.run([*command, *needed]).returncode:
        sys.exit("pip could not gather the wheels: see its message above")
    size = sum(wheel.stat().st_size for wheel in folder.iterdir())
    print(f"Take {folder.relative_to(ROOT)} ({size / 1e6:.0f} MB) to the host with this checkout.")


if __name__ == "__main__":
    main(sys.argv[1])
