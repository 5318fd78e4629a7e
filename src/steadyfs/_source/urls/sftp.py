"""The backend for SFTP."""

import contextlib
import socket
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import paramiko  # noqa: F401 (imported here, on the caller's thread, and not by a thread that a fork could cut off)

from ..attempt import Attempt
from ..backend import MakeTempFile, ServerClock
from . import generic

_REQUEST = 32768


class SftpBackend(generic.FsspecBackend):
    width = 8

    def __init__(self, url: str, options: Mapping[str, Any], clock: ServerClock, make_temp_file: MakeTempFile) -> None:
        super().__init__(url, options, clock, make_temp_file)
        self._handshakes = threading.Semaphore(4)  # sshd drops connections once ten are logging in

    def connect(self, attempt: Attempt, **options: Any) -> Any:
        timeouts = dict.fromkeys(
            ("timeout", "banner_timeout", "auth_timeout", "channel_timeout"), attempt.policy.timeout
        )
        turn = self._handshakes.acquire(timeout=attempt.policy.timeout / 8)
        try:
            fs = super().connect(attempt, **timeouts)
        finally:
            if turn:
                self._handshakes.release()
        with contextlib.suppress(AttributeError):  # a proxy command is no socket
            fs.client.get_transport().sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return fs

    def disconnect(self, fs: Any) -> None:
        fs.client.close()

    @contextlib.contextmanager
    def connected(self, attempt: Attempt) -> Iterator[tuple[Any, str]]:
        with super().connected(attempt) as (fs, path):
            fs.ftp.get_channel().settimeout(generic.patience(attempt))
            yield fs, path

    def sample(self, fs: Any, path: str, start: int, end: int) -> bytes:
        return b"".join(self.chunks(fs, path, start, end))

    def chunks(self, fs: Any, path: str, start: int, end: int | None) -> Iterator[bytes]:
        """Ask for a megabyte at a time: plain reads wait a round trip for each 32 kB."""
        assert end is not None
        file = fs.ftp.open(path, "rb")
        for first in range(start, end, generic.CHUNK):
            last = min(first + generic.CHUNK, end)
            yield from file.readv([(at, min(_REQUEST, last - at)) for at in range(first, last, _REQUEST)])
        file.close()  # not after a fault, when it would wait on a dead connection
