"""`make gpu`: tests and measures this machine's GPU, and writes one file to attach to a report.

It installs nothing and needs no network. Each step is a process of its own with a deadline, so a
driver that crashes or hangs still leaves a result. With no GPU, it rehearses on the CPU.
"""

import ctypes
import json
import os
import platform
import signal
import subprocess
import sys
import threading
import time
import zipfile
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
WHEELS = ROOT / ".wheels" / f"{sys.version_info[0]}.{sys.version_info[1]}-{platform.machine()}"
SECONDS = 440  # for all steps
GRACE_SECONDS = 5
PR_SET_CHILD_SUBREAPER = 36
PACKAGES = ("torch", "triton", "cuda-bindings", "numba", "numpy", "vllm")
TESTS = ["-m", "pytest", "tests/gpu", "-v", "--tb=short", "--no-header", "-p", "no:cacheprovider"]


def main(result_file: Path) -> int:
    result: dict[str, Any] = {"machine": machine(), "steps": []}
    save(result, result_file)  # a path that cannot be written shows before the minutes are spent
    deadline = time.monotonic() + SECONDS
    # A step that crashes leaves its servers to us, and their files in our folder.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    with TemporaryDirectory(prefix="kvtier-gpu-", dir="/tmp") as folder:
        environment = with_packages(Path(folder, "packages")) | {"TMPDIR": folder}
        measured = Path(folder, "measured.json")
        # torch then maps its memory piece by piece into one range, as vLLM 0.35 does its KV.
        mapped = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
        for name, arguments, variables, seconds in (
            ("doctor", ["-m", "kvtier", "doctor"], {}, 120),
            ("tests", TESTS, {}, 120),
            ("tests with KV in virtual-memory mappings", TESTS, mapped, 90),
            ("measurements", ["-m", "kvtier.tools.bench.gpu", str(measured)], {}, SECONDS),
        ):
            seconds = min(seconds, int(deadline - time.monotonic()))
            try:
                result["steps"].append(run_step(name, arguments, environment | variables, seconds))
            finally:
                kill_children()
            if measured.exists():
                result = json.loads(measured.read_text()) | result
            save(result, result_file)
    print(*summary(result), f"All of this is in {result_file}", sep="\n")
    return any(step["outcome"] != "passed" for step in result["steps"])


def with_packages(folder: Path) -> dict[str, str]:
    """An environment that has this checkout's kvtier and the wheels that were carried here."""
    for wheel in WHEELS.glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder)
    paths = [str(ROOT / "src"), str(folder), os.environ.get("PYTHONPATH", "")]
    # The user's settings may name a production server's disk or remote.
    settings = ("KVTIER_", "DYN_KVBM_", "LMCACHE_")
    kept = {k: v for k, v in os.environ.items() if not k.startswith(settings)}
    environment = kept | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    imports = [sys.executable, "-c", "import pytest, kvtier.cli, kvtier.server.main"]
    check = subprocess.run(imports, env=environment, capture_output=True, text=True)
    if check.returncode:
        sys.exit(
            f"{check.stderr.splitlines()[-1]}\nOn a machine with a network, run "
            f"`make gpu-wheels FOR={WHEELS.name}`, and bring the folder .wheels here."
        )
    return environment | {"PYTHONUNBUFFERED": "1"}


def run_step(
    name: str, arguments: list[str], environment: dict[str, str], seconds: int
) -> dict[str, Any]:
    print(f"\n== {name}", flush=True)
    lines: list[str] = []
    began = time.monotonic()
    process = subprocess.Popen(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    )

    def echo() -> None:
        for line in process.stdout or ():
            print(line, end="", flush=True)
            lines.append(line.rstrip())

    reader = threading.Thread(target=echo, daemon=True)
    reader.start()
    try:
        status = process.wait(seconds)
        outcome = f"failed with status {status}" if status else "passed"
    except subprocess.TimeoutExpired:
        outcome = f"stopped after {seconds} s"
        process.send_signal(signal.SIGINT)  # so that it stops its servers
    finally:
        reader.join(GRACE_SECONDS)
        process.kill()
        with suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)  # only then are its servers our children
    took = round(time.monotonic() - began)
    return {"name": name, "outcome": outcome, "seconds": took, "output": lines}


def kill_children() -> None:
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                os.kill(int(stat.parent.name), signal.SIGKILL)


def machine() -> dict[str, str]:
    found = {
        "commit": output_of("git", "describe", "--always", "--dirty"),
        "gpus": output_of("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"),
        "system": platform.platform(),
        "cores": str(os.cpu_count()),
        "python": platform.python_version(),
    }
    return found | {name: d.version for name in PACKAGES for d in metadata.distributions(name=name)}


def output_of(*command: str) -> str:
    try:
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout.strip()


def save(result: dict[str, Any], file: Path) -> None:
    try:
        file.write_text(json.dumps(result, indent=1, ensure_ascii=False), encoding="utf-8")
    except OSError as error:
        sys.exit(f"Cannot write {file}: {error.strerror}. Give another path as RESULT=FILE.")


def summary(result: dict[str, Any]) -> list[str]:
    lines = ["", *(f"{step['name']}: {step['outcome']}" for step in result["steps"])]
    output = (line for step in result["steps"] for line in step["output"])
    lines += [*dict.fromkeys(line for line in output if line.startswith("SKIPPED")), ""]
    if "device" in result:
        lines.append(
            f"On {result['device']}:"
            if result["on_a_gpu"]
            else "NO GPU WAS TESTED. This was a rehearsal on the CPU, beside the targets for a GPU:"
        )
    for each in result.get("targets", ()):
        verdict = (": met" if each["met"] else ": MISSED") if result["on_a_gpu"] else ""
        lines.append(f"  {each['name']:28}{each['measured']:24}target {each['target']}{verdict}")
    return lines


if __name__ == "__main__":
    try:
        sys.exit(main(Path(sys.argv[1])))
    except KeyboardInterrupt:
        sys.exit(130)
