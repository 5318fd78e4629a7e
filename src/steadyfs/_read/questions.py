"""Where the stand-ins of `install` get their answers."""

import time
from typing import Any

from .._source.backend import Listing
from .look_ups import Answer, LookUpItem
from .observers import Observers
from .read_ahead import ReadAhead
from .reader import Reader
from .routing import Target
from .scans import PAUSE, Scans
from .written import Written

#: Seconds for which an answer that a scan has got ahead is good. "Not found" is good for no longer than a pause.
_SCANNED_HOLDS = 2.0


class Questions:
    def __init__(
        self, reader: Reader, read_ahead: ReadAhead, scans: Scans, observers: Observers, written: Written
    ) -> None:
        self._reader = reader
        self._read_ahead = read_ahead
        self._scans = scans
        self._observers = observers
        self._written = written

    def ask(self, target: Target) -> Any:
        """The `info` or the listing."""
        is_in_sample = bool(self._observers.by_thread) and self._observers.note(target)
        if repeated := self._read_ahead.repeats.take(target.cache_name):
            return repeated.value.unwrap(target)
        with self._scans.step(target) as is_scanned:
            answer = self._from_read_ahead(target, is_scanned) or self._from_source(target, is_in_sample)
        if isinstance(answer.found, Listing):
            self._scans.note_listing(target, answer.found)
        return answer.unwrap(target)

    def _from_read_ahead(self, target: Target, is_scanned: bool) -> Answer | None:
        result = self._read_ahead.take_answer(target) if self._read_ahead.is_active else None
        if result is None:
            return None
        answer = result.value
        if is_scanned and time.monotonic() - answer.asked_at > (PAUSE if answer.is_missing else _SCANNED_HOLDS):
            return None
        if not answer.is_missing:
            self._read_ahead.repeats.allow(target.cache_name, result)
        return answer

    def _from_source(self, target: Target, is_in_sample: bool) -> Answer:
        item = LookUpItem(target, self._written if is_in_sample else None)
        return self._reader.wait(item, self._reader.task(item)).value
