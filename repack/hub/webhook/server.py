"""The HTTP side of the webhook: it stores each delivery, and answers at once."""

import asyncio
import hmac
import logging
import socket
import sqlite3
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from starlette.requests import ClientDisconnect

from repack.errors import UsageError
from repack.hub.webhook.credentials import require_secret, require_token, start_logging
from repack.hub.webhook.jobs import DATABASE, Arrival, JobStore, lock_state
from repack.hub.webhook.payload import PAYLOAD_BYTES, PayloadError, parse_delivery
from repack.hub.webhook.settings import WebhookSettings
from repack.hub.webhook.worker import Worker
from repack.version import __version__

BACKLOG = 1024
SHUTDOWN_SECONDS = 5

log = logging.getLogger(__name__)


def run_server(settings: WebhookSettings, host: str, port: int, folder: Path) -> None:
    secret = require_secret()
    require_token()
    start_logging()
    with _listen(host, port) as listener, lock_state(folder) as scratch:
        jobs = JobStore(folder / DATABASE)
        worker = Worker(settings, jobs, scratch)
        thread = threading.Thread(target=worker.run_forever, daemon=True)
        thread.start()
        app = build_app(settings, secret, jobs, worker.wake.set, thread.is_alive)
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,  # a URL may carry ?secret=
            server_header=False,
            backlog=BACKLOG,
            timeout_graceful_shutdown=SHUTDOWN_SECONDS,
        )
        address = f"[{host}]" if ":" in host else host
        log.info("listening on http://%s:%d/webhook", address, listener.getsockname()[1])
        with suppress(KeyboardInterrupt):  # the usual way to stop a server
            uvicorn.Server(config).run([listener])


def build_app(
    settings: WebhookSettings,
    secret: bytes,
    jobs: JobStore,
    wake_worker: Callable[[], None],
    is_working: Callable[[], bool],
) -> FastAPI:
    app = FastAPI(openapi_url=None)
    group_commit = _GroupCommit(jobs, settings.settle)

    async def receive(request: Request) -> JSONResponse:
        given = request.headers.get("X-Webhook-Secret", "").encode("latin-1")
        if not hmac.compare_digest(given, secret):
            return _refusal(401, "X-Webhook-Secret is missing or wrong")
        try:
            if (body := await _read_body(request)) is None:
                return _refusal(413, f"The payload is over the limit of {PAYLOAD_BYTES:,} bytes")
            delivery = parse_delivery(body, settings)
            if delivery.ignored_because:
                return JSONResponse({"ignored": delivery.ignored_because})
            delivery_id = request.headers.get("Webhook-Id", "")
            queued = await group_commit.store((delivery_id, delivery.pushes))
        except (PayloadError, ClientDisconnect) as error:
            return _refusal(400, str(error))
        except sqlite3.Error as error:
            log.error("a delivery could not be stored: %s", error)
            return _refusal(503, "The delivery could not be stored")  # the Hub will send it again
        if not queued:
            return JSONResponse({"ignored": "a replay"})
        wake_worker()
        return JSONResponse({"queued": queued}, 202)

    def health(request: Request) -> JSONResponse:
        status, code = ("ok", 200) if is_working() else ("the worker has stopped", 503)
        return JSONResponse({"status": status, "version": __version__, "jobs": jobs.counts()}, code)

    app.add_route("/webhook", receive, ["POST"])
    app.add_route("/health", health, ["GET"])
    return app


class _GroupCommit:
    """Deliveries that arrive together share one transaction, and so one wait for the disk."""

    def __init__(self, jobs: JobStore, delay: float) -> None:
        self._jobs = jobs
        self._delay = delay
        self._turn = asyncio.Lock()
        self._batch: list[Arrival] = []
        self._write: asyncio.Task[list[int]]

    async def store(self, arrival: Arrival) -> int:
        place = len(self._batch)
        self._batch.append(arrival)
        if place == 0:
            self._write = asyncio.create_task(self._write_batch())
        return (await asyncio.shield(self._write))[place]

    async def _write_batch(self) -> list[int]:
        async with self._turn:
            batch, self._batch = self._batch, []
            return await asyncio.to_thread(self._jobs.add, batch, self._delay)


async def _read_body(request: Request) -> bytes | None:
    """None as soon as the body is known to be too long."""
    if int(request.headers.get("Content-Length", 0)) > PAYLOAD_BYTES:
        return None
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > PAYLOAD_BYTES:
            return None
    return bytes(body)


def _refusal(status: int, reason: str) -> JSONResponse:
    return JSONResponse({"error": reason}, status)


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=BACKLOG)
    except OSError as error:
        raise UsageError(f"Cannot listen on {host} port {port}: {error.strerror}") from None
    # Connections inherit this. Without it, each answer's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener
