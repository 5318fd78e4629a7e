"""The first attempt at small files, in bulk.

With a call for each file, the bookkeeping costs more than the file. Here a few long-lived calls take files from
one queue, and the lane stores what they fetched many at a time. Whatever is not plain sailing (a fault, a stall,
a larger file, one that is cached already) is handed back, to get a call of its own with retries and deadlines.
"""

import contextlib
from collections import deque
from time import monotonic
from typing import Any

from .._base import cores
from .._cache.cache import Claim
from .._cache.store import Record
from .._read import process
from .._read.ahead import SMALL
from .._read.routes import Target
from .._source.call import Call, Cancelled
from .._source.source import Source

_REBIND_EVERY = 0.25
_MOST_UNKEPT = 192
_STALLED = 1.0


def _refuse_large(call: Call[Any], size: int) -> None:
    if size > SMALL:
        raise Cancelled


class Express:
    def __init__(self, source: Source, on_a_mount: bool) -> None:
        self.source = source
        self._on_a_mount = on_a_mount  # a URL's client has threads of its own
        self._owner = process.current()
        self._todo: deque[Target] = deque()
        self._pullers: list[Call[None]] = []
        self._attempts: set[Call[Any]] = set()
        self._ended: deque[tuple[Target, tuple[Record, Claim] | None]] = deque()
        self._moved = monotonic()
        self._closed = False
        self._core: int | None = None
        self._bound = 0.0
        #: The files that were put in and have not come out.
        self.files: dict[int, Target] = {}

    def put(self, target: Target) -> None:
        self.files[id(target)] = target
        self._todo.append(target)

    def tend(self) -> tuple[list[tuple[int, bool]], list[Target]]:
        """Keep things going. Gives the size of each fetched file and whether it was kept, and those handed back."""
        ended = [self._ended.popleft() for _ in range(len(self._ended))]
        fetched = [result for _, result in ended if result]
        try:
            kept = self._owner.cache.keep_all([record for record, _ in fetched]) if fetched else []
        finally:
            for _, claim in fetched:
                claim.release()
        for target, _ in ended:
            del self.files[id(target)]
        handed_back = [target for target, result in ended if not result]
        if ended or not self.files:
            self._moved = monotonic()
        self._start_pullers()
        return [(len(record.data), fits) for (record, _), fits in zip(fetched, kept, strict=True)], handed_back

    @property
    def stalled(self) -> bool:
        return monotonic() - self._moved > _STALLED

    def close(self) -> list[Target]:
        """Stop for good, and hand back every file that has not come out."""
        self._closed = True
        cores.bind(None)
        for call in [*self._pullers, *self._attempts.copy()]:
            call.cancel()
        self._release()
        files, self.files = self.files, {}
        return list(files.values())

    def _start_pullers(self) -> None:
        if self._on_a_mount and monotonic() - self._bound > _REBIND_EVERY:
            self._core, self._bound = cores.rebind(), monotonic()
        self._pullers = [puller for puller in self._pullers if not puller.over]
        while len(self._pullers) < min(self.source.pool.width, len(self._todo)):
            self._pullers.append(next(iter(self.files.values())).call(self._pull, urgent=False))
            self._pullers[-1].core = self._core
            self.source.pool.submit(self._pullers[-1])

    def _release(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                if result := self._ended.popleft()[1]:
                    result[1].release()

    # On the source's threads

    def _pull(self, puller: Call[None]) -> None:
        fetch = self._owner.reader.fetch_if_missing
        while not self._closed and puller.core == self._core and len(self._ended) < _MOST_UNKEPT:
            try:
                target = self._todo.popleft()
            except IndexError:
                return
            attempt = target.call(id, urgent=False)
            attempt.attempts, attempt.reserve = 1, _refuse_large
            self._attempts.add(attempt)
            try:
                self._ended.append((target, fetch(target, self.source, attempt)))
            except Exception:  # its own call will meet the error again, if it lasts
                self._ended.append((target, None))
            self._attempts.remove(attempt)
        if self._closed:
            self._release()
