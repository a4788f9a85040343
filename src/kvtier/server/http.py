"""Health, metrics and administration over HTTP."""

import asyncio
import errno
import hmac
import ipaddress
import logging
import socket
from collections.abc import Awaitable, Callable

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError

from kvtier.errors import UserError
from kvtier.server import metrics
from kvtier.server.arguments import json_object
from kvtier.server.commands import change, clear_or_erase
from kvtier.server.listener import Listener
from kvtier.server.node import Node
from kvtier.server.status import UnknownRequestError, explain, status
from kvtier.settings import DEFAULT_HTTP_PORT, Settings

log = logging.getLogger(__name__)

_MOST_BODY_BYTES = 1 << 20
_OPEN_ROUTES = ("/health", "/metrics")
Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


def bind(settings: Settings) -> socket.socket:
    host, port = settings.http_host, settings.http_port
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server(
            (host, DEFAULT_HTTP_PORT if port is None else port), family=family
        )
    except (OSError, ValueError, TypeError) as error:
        if port is None and getattr(error, "errno", None) == errno.EADDRINUSE:
            log.warning("Port %d is taken, so HTTP gets a free one", DEFAULT_HTTP_PORT)
            return socket.create_server((host, 0), family=family)
        raise UserError(
            f"Cannot serve HTTP on {host!r} port {port or DEFAULT_HTTP_PORT}: {error}. "
            "Choose another --http-host or --http-port."
        ) from None


async def serve(
    listener: socket.socket, node: Node, engines: Listener
) -> Callable[[], Awaitable[None]]:
    """Returns the function that stops it."""
    local = _is_loopback(listener.getsockname()[0])

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path not in _OPEN_ROUTES:
            refusal = _refusal(request, node.settings.http_token, local)
            if refusal is not None:
                return refusal
        try:
            return await handler(request)
        except UserError as error:
            return _error(404 if isinstance(error, UnknownRequestError) else 400, str(error))

    async def get_health(request: web.Request) -> web.Response:
        if engines.problem:
            return web.json_response({"status": "failing", "error": engines.problem}, status=503)
        return web.json_response({"status": "ok"})

    async def get_status(request: web.Request) -> web.Response:
        return _json(status(node))

    async def get_metrics(request: web.Request) -> web.Response:
        kind = "text/plain; version=0.0.4; charset=utf-8"
        body = await asyncio.to_thread(metrics.render, status(node))  # many engines make it long
        return web.Response(body=body, headers={"Content-Type": kind})

    async def get_request(request: web.Request) -> web.Response:
        return _json(explain(node, request.match_info["id"]))

    async def post_clear(request: web.Request) -> web.Response:
        query = request.rel_url.raw_query_string
        return web.json_response(await clear_or_erase(node, query, await request.read()))

    async def post_settings(request: web.Request) -> web.Response:
        if request.query:
            raise UserError('Give the settings in the body, like {"disk_size": "1TB"}')
        return web.json_response(change(node, json_object(await request.read())))

    app = web.Application(middlewares=[guard], client_max_size=_MOST_BODY_BYTES)
    app.router.add_get("/health", get_health)
    app.router.add_get("/status", get_status)
    app.router.add_get("/metrics", get_metrics)
    app.router.add_get("/requests/{id:.+}", get_request)
    app.router.add_post("/clear", post_clear)
    app.router.add_post("/settings", post_settings)
    log.addFilter(_without_requests)
    runner = web.AppRunner(app, access_log=None, logger=log)
    await runner.setup()
    site = web.SockSite(runner, listener)
    await site.start()
    return site.stop


def _without_requests(record: logging.LogRecord) -> bool:
    """aiohttp logs a request line that it cannot parse, which may have a salt in it."""
    error = record.exc_info[1] if record.exc_info else None
    if isinstance(error, HttpProcessingError):
        record.msg, record.args, record.exc_info = "Refused a malformed HTTP request", (), None
    return True


def _refusal(request: web.Request, token: str | None, local: bool) -> web.Response | None:
    # Browsers name the page on every POST, and they cannot be made to leave it out.
    if "Origin" in request.headers or request.headers.get("Sec-Fetch-Site", "none") != "none":
        return _error(403, "Web pages may not use this route")
    if token is not None:
        given = request.headers.get("Authorization", "").encode(errors="surrogateescape")
        if not hmac.compare_digest(given, f"Bearer {token}".encode(errors="surrogateescape")):
            return _error(401, "Send the server's http_token as `Authorization: Bearer TOKEN`")
    elif not local:
        return _error(403, "Off loopback this route needs a token: start with --http-token")
    elif not _is_loopback(_host_name(request.host)):
        # A page can point a name of its own at 127.0.0.1.
        return _error(403, "Address this server as localhost or 127.0.0.1, or set --http-token")
    return None


def _host_name(header: str) -> str:
    return header[1:].partition("]")[0] if header.startswith("[") else header.partition(":")[0]


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _json(result: msgspec.Struct) -> web.Response:
    return web.json_response(text=msgspec.json.encode(result).decode())


def _error(code: int, message: str) -> web.Response:
    return web.json_response({"error": message}, status=code)
