"""For a client that is thread-safe. One serves all threads, as each would look for credentials anew."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from ..attempt import Attempt
from ..backend import MakeTempFile, ServerClock
from . import generic


class SharingBackend(generic.FsspecBackend):
    width = 64
    check_opens = True  # it takes a connection, and a server has only so many

    def __init__(self, url: str, options: Mapping[str, Any], clock: ServerClock, make_temp_file: MakeTempFile) -> None:
        super().__init__(url, options, clock, make_temp_file)
        self._fs: Any = None
        self._connecting = threading.Lock()

    def client(self, attempt: Attempt) -> Any:
        with self._connecting:
            if self._fs is None:
                self._fs = self.connect(attempt)
            return self._fs

    @contextlib.contextmanager
    def connected(self, attempt: Attempt) -> Iterator[tuple[Any, str]]:
        fs = self.client(attempt)
        yield fs, self.path_in(fs, attempt.path)
