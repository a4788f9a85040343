"""Stands in for `vllm serve`. FAKE_VLLM holds its settings as JSON.

Each launch adds a line to `launches` in their folder, and leaves a worker that has a process group
of its own and ignores SIGTERM.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

SETTINGS = json.loads(os.environ["FAKE_VLLM"])
FOLDER, RANKS = Path(SETTINGS["folder"]), SETTINGS.get("ranks", 1)
MAX_TOKENS = 2048

parser = argparse.ArgumentParser()
parser.add_argument("--host")
parser.add_argument("--port", type=int)
parser.add_argument("--api-key", nargs="+", default=[os.environ.get("VLLM_API_KEY")])
parser.add_argument("--served-model-name", default="model")
parser.add_argument("--kv-cache-memory-bytes", type=int, default=8_000_000)
parser.add_argument("--kv-transfer-config", type=json.loads, default={})
FLAGS, _ = parser.parse_known_args()
CONNECTOR = FLAGS.kv_transfer_config.get("kv_connector", "none")
EXTRA = FLAGS.kv_transfer_config.get("kv_connector_extra_config", {})


def is_running(pid):
    try:
        return bool(Path(f"/proc/{pid}/maps").read_bytes())
    except OSError:
        return False


def record(name, **fields):
    with open(FOLDER / name, "a") as file:
        file.write(json.dumps({"connector": CONNECTOR, **fields}) + "\n")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        size = FLAGS.kv_cache_memory_bytes // 1000
        labels = f'block_size="16",kv_cache_size_tokens="{size}"'
        # Two API servers, which each report every rank.
        metrics = "".join(
            f'vllm:cache_config_info{{engine="{rank}",{labels},server="{server}"}} 1\n'
            for rank in range(RANKS)
            for server in range(2)
        )
        config = "tensor_parallel_size=2, pipeline_parallel_size=1, "
        config += f"device_config={SETTINGS.get('device', 'cpu')}"
        pages = {
            "/metrics": metrics,
            "/v1/models": {"data": [{"id": FLAGS.served_model_name, "max_model_len": MAX_TOKENS}]},
            "/server_info": {"vllm_config": config},
            "/version": {"version": SETTINGS.get("version")},
        }
        self.reply(pages.get(self.path, ""))

    def do_POST(self):
        if self.path.startswith("/reset_prefix_cache"):
            record("resets", path=self.path)
            return self.reply({"success": True})
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt = body["prompt"]
        tokens = len(prompt.split() if isinstance(prompt, str) else prompt)
        rank = self.headers["X-data-parallel-rank"]
        record("requests", tokens=tokens, ignore_eos=body.get("ignore_eos"), rank=rank)
        if body["model"] != FLAGS.served_model_name or tokens + body["max_tokens"] > MAX_TOKENS:
            return self.reply("no such model, or too long", 400)
        if SETTINGS.get("hangs") == CONNECTOR:
            time.sleep(600)
        if SETTINGS.get("dies_at") == tokens:
            os._exit(9)
        usage = {"prompt_tokens": tokens, "completion_tokens": body["max_tokens"]}
        choice = {"text": " the" * body["max_tokens"], "finish_reason": "length"}
        return self.reply(f"data: {json.dumps({'choices': [choice], 'usage': usage})}\n\n")

    def reply(self, page, status=200):
        key = FLAGS.api_key[0]
        if key and self.path.startswith("/v1") and self.headers["Authorization"] != f"Bearer {key}":
            status = 401
        self.send_response(status)
        self.end_headers()
        self.wfile.write((page if isinstance(page, str) else json.dumps(page)).encode())


def main():
    if SETTINGS.get("stubborn"):
        signal.signal(signal.SIGTERM, lambda *_: record("terminations"))
    launches = FOLDER / "launches"
    earlier = map(json.loads, launches.read_text().splitlines()) if launches.exists() else []
    crowded = any(is_running(pid) for launch in earlier for pid in launch["pids"])
    worker = subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 600"], process_group=0)
    variables = {k: v for k, v in os.environ.items() if k.startswith(("KVTIER_", "VLLM_"))}
    pids = [os.getpid(), worker.pid]
    record("launches", words=sys.argv[1:], extra=EXTRA, env=variables, pids=pids, crowded=crowded)
    if SETTINGS.get("fails") == CONNECTOR:
        sys.exit(f"out of cheese{SETTINGS.get('last_words', '')} with {' '.join(sys.argv[1:])}")
    if SETTINGS.get("never_ready") == CONNECTOR:
        time.sleep(600)
    if CONNECTOR == "KVTierConnector":
        from kvtier.tools.harness.stand_in import StandIn

        Handler.ranks = [StandIn(EXTRA["socket"]) for _ in range(RANKS)]
    ThreadingHTTPServer((FLAGS.host, FLAGS.port), Handler).serve_forever()


main()
