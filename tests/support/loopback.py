"""An HTTP server on loopback that records its requests, and fails when it is told to."""

import json
import re
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit


@dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: object
    body: bytes
    sent: int = 0

    def matches(self, pattern):
        return re.search(pattern, f"{self.method} {self.path}")

    @property
    def json(self):
        return json.loads(self.body)


@dataclass
class Answer:
    body: object = b""
    status: int = 200
    headers: dict = field(default_factory=dict)


@dataclass
class Interception:
    pattern: str
    handle: object
    times: float


class LoopbackServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.lock = threading.RLock()
        self._interceptions = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def route(self, request):
        """The usual answer."""
        raise NotImplementedError

    def intercept(self, pattern, handle, times=1):
        """Answer requests whose "METHOD /path" matches with `handle(request, usual_answer)`."""
        self._interceptions.append(Interception(pattern, handle, times))

    def fail(self, pattern, status, times=1, headers=None, *, after_acting=False):
        def handle(request, usual):
            if after_acting:
                usual()
            return Answer({"error": "Stand-in failure"}, status, headers or {})

        self.intercept(pattern, handle, times)

    def seen(self, pattern):
        return [each for each in self.requests if each.matches(pattern)]

    def answer(self, request):
        with self.lock:
            self.requests.append(request)
            live = (each for each in self._interceptions if each.times > 0)
            interception = next((each for each in live if request.matches(each.pattern)), None)
            if interception is None:
                return self.route(request)
            interception.times -= 1
        return interception.handle(request, lambda: self.route(request))


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def respond(self):
        url = urlsplit(self.path)
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, url.path, dict(parse_qsl(url.query)), self.headers, sent)
        answer = self.server.answer(request)
        body = answer.body if isinstance(answer.body, bytes) else json.dumps(answer.body).encode()
        headers = {"Content-Length": len(body)} | answer.headers
        self.close_connection = headers["Content-Length"] != len(body)
        self.send_response(answer.status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            request.sent = len(body)
            self.wfile.write(body)

    do_GET = do_HEAD = do_POST = do_PUT = respond

    def log_message(self, *_):
        pass
