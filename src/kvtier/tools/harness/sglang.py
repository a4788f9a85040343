"""SGLang as a child process."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.error import HTTPError

from kvtier.tools.harness.processes import HOST, free_port, wait_until
from kvtier.tools.harness.vllm import BaseEngine

SGLANG_ENV = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",  # or each health check is a request
    "SGLANG_HOST_IP": HOST,  # or it looks for a route to a public address
}
CPU_ENV = {
    "SGLANG_USE_CPU_ENGINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "TORCHDYNAMO_DISABLE": "1",  # g++ would take half a minute over the first request
}
CPU_FLAGS = (
    *("--device", "cpu", "--attention-backend", "torch_native", "--grammar-backend", "none"),
    *("--skip-server-warmup", "--sleep-on-idle"),
)
_SOURCES = {"host": "ram", "storage": "disk"}


class SglangEngine(BaseEngine):
    """Our flags come last, so they override the command's."""

    def __init__(
        self, command: Sequence[str], log: Path, env: Mapping[str, str] | None = None
    ) -> None:
        port = free_port()
        words = [*command, "--host", HOST, "--port", str(port), "--enable-cache-report"]
        # It builds its hash with the ninja that is installed beside it.
        path = os.pathsep.join([os.path.dirname(command[0]), os.environ.get("PATH", "")])
        super().__init__(words, port, log, SGLANG_ENV | {"PATH": path} | dict(env or {}))

    def prompt_tokens(self) -> dict[str, float]:
        metrics = self.metrics()
        cached = metrics.by("sglang:cached_tokens_total", "cache_source")
        computed = metrics.total("sglang:prompt_tokens_total") - sum(cached.values())
        return {_SOURCES.get(name, name): n for name, n in cached.items()} | {"computed": computed}

    def reset_device_cache(self, connector_too: bool = False) -> None:
        """SGLang refuses while a request holds slots."""

        def flush() -> bool:
            try:
                self.call("/flush_cache", "POST")
            except HTTPError as error:
                if error.code != 400:
                    raise
                return False
            return True

        wait_until(flush, f"the engine to release its slots: see {self.log}")
