"""An HTTP server on loopback whose replies a test decides, and which notes each request as it arrived."""

import contextlib
import threading
import time
from collections.abc import Callable, Mapping
from email.message import Message
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from tests.rigs.proxy import HOST

_OF_ONE_HOP = ("Connection", "Date", "Server")


class Request(NamedTuple):
    method: str
    target: str
    headers: Message
    at: float


class Reply(NamedTuple):
    status: int = 200
    body: bytes = b"data"
    headers: Mapping[str, str] = {"ETag": '"1"'}


class ScriptedServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__((HOST, 0), _Handler)
        self.origin = f"http://{HOST}:{self.server_port}"
        self.requests: list[Request] = []
        self.answer: Callable[[Request], Reply] = lambda request: Reply()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self.shutdown()
        self.server_close()

    @property
    def targets(self) -> list[str]:
        return [request.target for request in self.requests]


def relay_to(port: int) -> Callable[[Request], Reply]:
    """Answers as the server on that port of loopback does."""

    def answer(request: Request) -> Reply:
        with contextlib.closing(HTTPConnection(HOST, port)) as connection:
            connection.request(request.method, request.target, headers=dict(request.headers))
            reply = connection.getresponse()
            headers = {name: value for name, value in reply.getheaders() if name not in _OF_ONE_HOP}
            return Reply(reply.status, reply.read(), headers)

    return answer


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        request = Request(self.command, self.path, self.headers, time.monotonic())
        self.server.requests.append(request)
        reply = self.server.answer(request)
        self.send_response(reply.status)
        for name, value in {"Content-Length": len(reply.body), **reply.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(reply.body)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *arguments):
        pass
