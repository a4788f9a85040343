"""The real readers of KV events. Start them only in a `Network`: Dynamo's listens everywhere."""

import importlib.util
import json
import re
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

from kvtier.tools.harness.processes import HOST, Process, find_program, free_port, wait_until
from tests.support.needs import lacking
from tests.support.serving import post

MODEL = "model"


def _missing(name):
    lacking(f"{name} is missing: run scripts/setup.sh")


class KvRouter(Process):
    """vllm-router with these flags. Only its debug log says what it has credited."""

    def __init__(self, *flags, log):
        port = free_port()
        command = [find_program("vllm-router") or _missing("vllm-router"), *flags]
        command += ["--host", HOST, "--port", str(port), "--log-level", "debug"]
        command += ["--prometheus-host", HOST, "--prometheus-port", str(free_port())]
        super().__init__([*command, "--worker-startup-check-interval", "1"], port, log)

    def route(self, path, body, headers=None):
        """Gives the reply, and the fields of the router's decision."""
        before = len(self.decisions())
        reply = json.loads(post(self.url + path, body, headers))
        wait_until(lambda: len(self.decisions()) > before, "the router's decision", 30)
        return reply, self.decisions()[-1]

    def credit(self, tokens):
        _, decision = self.route("/v1/completions", {"model": MODEL, "prompt": tokens})
        return len(tokens) - int(decision["new_prefill_tokens"])

    def decisions(self):
        plain = re.sub(r"\x1b\[\d+m", "", self.log.read_text())
        lines = re.findall(r"KV request selected (.*)\n", plain)
        return [dict(re.findall(r'(\w+)="?([^\s"]+)', line)) for line in lines]


class DynamoIndexer(Process):
    def __init__(self, endpoint, block_tokens, log):
        if importlib.util.find_spec("dynamo") is None:
            _missing("ai-dynamo-runtime")
        port = free_port()
        command = [sys.executable, "-m", "dynamo.indexer", "--port", str(port), "--threads", "1"]
        command += ["--model-name", MODEL, "--block-size", str(block_tokens)]
        super().__init__([*command, "--workers", f"1={endpoint}"], port, log)

    def match(self, tokens, **fields):
        """The tokens that it finds down to the device, to RAM, and to the tiers below."""
        reply = post(f"{self.url}/query", {"model_name": MODEL, "token_ids": tokens} | fields)
        found = json.loads(reply)["instances"].get("1", {})
        return tuple(found.get(tier, 0) for tier in ("gpu", "cpu", "disk"))


class _Worker(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(200 if self.path in ("/health", "/v1/completions") else 404)
        self.send_header("Content-Length", "2")
        self.end_headers()
        self.wfile.write(b"{}")

    do_POST = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def idle_worker():
    """The URL of a worker that computes nothing, so that asking a router changes no cache."""
    with HTTPServer((HOST, 0), _Worker) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://{HOST}:{server.server_port}"
        server.shutdown()
