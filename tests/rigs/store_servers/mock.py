"""What the mocks of cloud services share: they serve the folder `files`, and note each request in `requests.log`."""

import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, unquote

from tests.rigs.proxy import HOST


class Mock(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    folder: Path

    def answer(self, path: str, query: dict[str, str]) -> None:
        raise NotImplementedError

    def do_GET(self):
        with (self.folder / "requests.log").open("a") as log:
            print(self.command, self.path, file=log)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path, _, query = self.path.partition("?")
        self.answer(unquote(path), dict(parse_qsl(query)))

    do_HEAD = do_POST = do_GET

    def log_message(self, *arguments):
        pass

    @property
    def root(self) -> Path:
        return self.folder / "files"

    def name_of(self, file: Path) -> str:
        return file.relative_to(self.root).as_posix()

    def below(self, prefix: str) -> list[Path]:
        """The files and folders that a listing with this prefix and the delimiter `/` names."""
        folder = self.root / prefix.rpartition("/")[0]
        return sorted(file for file in folder.glob("*") if self.name_of(file).startswith(prefix))

    def send(self, status: int, body: bytes = b"", headers: dict | None = None) -> None:
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def send_json(self, status: int, value: object, headers: dict | None = None) -> None:
        self.send(status, json.dumps(value).encode(), {"Content-Type": "application/json", **(headers or {})})

    def send_file(self, file: Path, headers: dict, range_header: str = "Range") -> None:
        size = file.stat().st_size
        if range_header not in self.headers:
            return self.send(200, file.read_bytes(), headers)
        first, last = self.headers[range_header].removeprefix("bytes=").split("-")
        start = int(first)
        end = min(int(last or size) + 1, size)
        if start >= size:
            return self.send(416, headers={"Content-Range": f"bytes */{size}"})
        with file.open("rb") as opened:
            opened.seek(start)
            data = opened.read(end - start)
        return self.send(206, data, {**headers, "Content-Range": f"bytes {start}-{end - 1}/{size}"})


def number_of(file: Path) -> int:
    """Changes with each upload."""
    return file.stat().st_ctime_ns


def serve(mock: type[Mock]) -> None:
    folder, port = sys.argv[1:]
    mock.folder = Path(folder)
    ThreadingHTTPServer.request_queue_size = 128
    ThreadingHTTPServer((HOST, int(port)), mock).serve_forever()
