"""vLLM and its router as child processes."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kvtier.tools.harness.processes import HOST, Process, free_port, require_program, wait_until

_VLLM_SOURCES = {
    "local_cache_hit": "device",
    "external_kv_transfer": "external",
    "local_compute": "computed",
}
VLLM_ENV = {
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_SERVER_DEV_MODE": "1",  # adds /reset_prefix_cache and /server_info
}
_ENGINE_ENV = VLLM_ENV | {
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": HOST,
    # Keeps a single worker in the scheduler's process, as on a GPU: one import of vLLM fewer.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}


class BaseEngine(Process):
    """An engine, whatever command starts it. The routes are vLLM's."""

    model = ""

    def prompt_tokens(self) -> dict[str, float]:
        """So far, by source."""
        totals = self.metrics().by("vllm:prompt_tokens_by_source_total", "source")
        return {_VLLM_SOURCES.get(name, name): count for name, count in totals.items()}

    def reset_device_cache(self, connector_too: bool = False) -> None:
        """Empty the device cache. vLLM refuses while a request or a store holds blocks."""
        path = "/reset_prefix_cache" + ("?reset_external=true" if connector_too else "")
        wait_until(
            lambda: json.loads(self.call(path, "POST"))["success"],
            f"the engine to release its blocks: see {self.log}",
        )


class Engine(BaseEngine):
    """`vllm serve` on CPU. `vllm_args` come last, so they override the flags given here."""

    def __init__(
        self,
        model: str | Path,
        *vllm_args: str,
        connector: Mapping[str, Any] | None = None,
        env: Mapping[str, str] | None = None,
        log: Path,
    ) -> None:
        self.model, port = str(model), free_port()
        command = [
            require_program("vllm"),
            "serve",
            self.model,
            "--host",
            HOST,
            "--port",
            str(port),
        ]
        command += ["--enforce-eager", "--enable-prompt-tokens-details"]
        for flag, default in {"--dtype": "float32", "--kv-cache-memory-bytes": "500000000"}.items():
            if flag not in vllm_args:
                command += [flag, default]
        if connector:
            command += ["--kv-transfer-config", json.dumps(connector)]
        super().__init__([*command, *vllm_args], port, log, _ENGINE_ENV | dict(env or {}))


class Router(Process):
    """`vllm-router` in front of engines. If there are decoders too, those only prefill."""

    def __init__(self, urls: Sequence[str], decode_urls: Sequence[str], log: Path) -> None:
        port = free_port()
        command = [require_program("vllm-router"), "--host", HOST, "--port", str(port)]
        command += ["--prometheus-host", HOST, "--prometheus-port", str(free_port())]
        command += ["--policy", "round_robin", "--worker-startup-check-interval", "1"]
        if decode_urls:
            command += ["--vllm-pd-disaggregation"]
            command += [word for url in urls for word in ("--prefill", url)]
            command += [word for url in decode_urls for word in ("--decode", url)]
        else:
            command += ["--worker-urls", *urls]
        super().__init__(command, port, log)
