"""A program's own `stat` and `listdir`: read ahead like files and, inside a sample, answered in an outage."""

import marshal
import os
import stat as modes
import time
from typing import Any, NamedTuple

from .._cache import names
from .._cache.entry import SMALL, Entry
from .._source import faults
from .._source.attempt import Attempt
from .._source.backend import Child, Listing, Version
from .._source.mount.backend import describe
from .._source.source import Source
from .items import Item, Result
from .routing import Question, Target
from .written import Written


class Answer(NamedTuple):
    #: An `info` or a listing; for a name that is not there, the errno.
    found: dict[str, Any] | Listing | int
    asked_at: float  # monotonic

    @property
    def is_missing(self) -> bool:
        return isinstance(self.found, int)

    def unwrap(self, target: Target) -> Any:
        if isinstance(self.found, int):
            raise OSError(self.found, os.strerror(self.found), target.display)
        return self.found


class LookUpItem(Item[Answer]):
    is_checkable = False

    def __init__(self, target: Target, written: Written | None = None) -> None:
        """With `written`, the answer is kept for an outage."""
        self.target = target
        self._written = written
        if written and target.route.cached:
            self.name = target.cache_name
            self.key = names.key_of(self.name)

    def fetch(self, source: Source, attempt: Attempt) -> Result[Answer]:
        may_keep = self._written is not None and self.key is not None and self._written.follow(self.target)
        answer = Answer(self._ask(source, attempt), time.monotonic())
        packed = _pack(answer) if may_keep else None
        if packed is None or len(packed) > SMALL:
            return Result(answer)
        return Result(answer, Version(0, len(packed), trusted=False), keep=packed)

    def from_cache(self, entry: Entry, data: bytes) -> Answer:
        found = marshal.loads(data)
        if isinstance(found, list):
            return Answer(Listing(Child(*fields) for fields in found), time.monotonic())
        return Answer(describe(os.stat_result(*found)) if isinstance(found, tuple) else found, time.monotonic())

    def last_write(self) -> float:
        return self._written.last(self.target) if self._written else 0

    def _ask(self, source: Source, attempt: Attempt) -> dict[str, Any] | Listing | int:
        try:
            if self.target.question is not Question.LIST:
                return source.info(attempt, follow=self.target.question is Question.STAT)
            listing = source.listing(attempt)
        except OSError as error:
            if error.errno is None or not faults.is_missing(error):
                raise
            return error.errno
        attempt.reserve(listing.size_in_memory)
        return listing


def _pack(answer: Answer) -> bytes:
    found = answer.found
    if isinstance(found, Listing):
        return marshal.dumps([tuple(child) for children in found.chunks() for child in children])
    if isinstance(found, int):
        return marshal.dumps(found)
    fields, others = found["stat"].__reduce__()[1]
    # Reading a file may move that time, and each epoch would then store a new answer.
    fields = (*fields[: modes.ST_ATIME], fields[modes.ST_MTIME], *fields[modes.ST_ATIME + 1 :])
    others |= {"st_atime": others["st_mtime"], "st_atime_ns": others["st_mtime_ns"]}
    return marshal.dumps((fields, others))
