"""Reading a large file by range, all of one version: from its shared copy, and from the source where that has gaps."""

import io
import itertools
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from .._cache.copies import RANGE, Hold
from .._source.backend import Span, Version
from .._source.faults import FileChangedError
from .._source.handle import Handle
from . import items
from .content import Content
from .items import Item, RangeItem
from .reader import Reader
from .routing import Target
from .window import Window

_MOST_AHEAD = 8  # blocks
_MOST_SPANS = 32  # under way at once
#: A reader that has read this many times in a row is taken to read on, by this many times as much again.
_STREAK, _GROWTH = 3, 4
_SMALL_GAP = 64 << 10  # a skip that does not end a run
_MOST_FROM_COPY = 128 << 10  # at once, for a reader that takes less
#: For readers that hop between an index and the data.
_KEPT_PIECES, _KEPT_BYTES = 32, 1 << 20
_NOTE_USE_EVERY = 60.0


class _Piece(NamedTuple):
    start: int
    end: int
    data: memoryview


class InRanges(Content):
    def __init__(
        self, reader: Reader, target: Target, version: Version, handle: Handle | None, bypass_cache: bool
    ) -> None:
        self.target = target
        self.size = version.size
        self.version = version
        self.is_bypassed = bypass_cache
        self.handle = handle or (Handle() if target.route.mount else None)
        if self.handle:
            self.handle.version = version
        self._copy = self.copy
        self._pieces: deque[_Piece] = deque()  # the newest first
        self._expected: Sequence[Span] = ()
        self._read_to = 0
        self._streak = _STREAK - 1  # one who begins at the start is likely to go on
        self._run = 0  # bytes read in that streak
        self._read_from_start = 0
        self._is_finding_hits = False
        self._hold: Hold | None = None
        self._take_up(reader)

    @property
    def read_so_far(self) -> int:
        return self._read_from_start

    def hold_copy(self) -> bool:
        """Keep the shared copy until the file is closed. False if that is not complete."""
        sharing = self._reader.cache.sharing
        self._hold = sharing.hold(self._copy) if self._copy and sharing.is_complete(self._copy) else None
        return self._hold is not None

    def use(self, reader: Reader) -> None:
        if reader is not self._reader:  # after a fork, the threads and the lock are the parent's
            self.target = reader.router.relocate(self.target)
            self._take_up(reader)
            if self._hold:
                self.hold_copy()

    def read_at(self, span: Span) -> bytes:
        start, end = span.within(self.size)
        whole = io.BytesIO(bytes(max(end - start, 0)))  # hands its buffer over without a copy
        with whole.getbuffer() as buffer:
            self.read_into(buffer, start)
        return whole.getvalue()

    def read_into(self, buffer: memoryview, offset: int) -> int:
        end = min(offset + len(buffer), self.size)
        if end <= offset:
            return 0
        with self._lock:
            if not 0 <= offset - self._read_to <= _SMALL_GAP:
                self._streak = self._run = 0
            self._streak += 1
            at = offset
            while at < end:
                with buffer[at - offset : end - offset] as rest:  # or a traceback would hold the caller's buffer
                    at += self._read_some(rest, at)
            self._run += end - offset
            self._read_to = end
            if offset <= self._read_from_start + _SMALL_GAP:
                self._read_from_start = max(self._read_from_start, end)
        return end - offset

    def read_spans(self, spans: list[Span]) -> list[bytes]:
        """In the order of the file, while the coming ones are fetched."""
        ordered = sorted(set(spans))
        parts = {}
        try:
            for following, span in enumerate(ordered, 1):
                self._expected = ordered[following : following + _MOST_SPANS]
                parts[span] = self.read_at(span)
        finally:
            self._expected = ()
        return [parts[span] for span in spans]

    def chunks(self) -> Iterator[bytes]:
        try:
            for block in items.blocks_of(self.size):
                self._expected = [Span(block.end, self.size)]
                yield self.read_at(block)
        finally:
            self._expected = ()

    def fill(self) -> Iterator[int]:
        cache = self._reader.cache
        assert self._copy
        missing = (block for block in items.blocks_of(self.size) if not cache.sharing.has(self._copy, *block))
        blocks = (self._item(block, only_to_store=True) for block in missing)
        for item, task in self._reader.window(_MOST_AHEAD).in_order((item, item) for item in blocks):
            self._wait(item, task)
            while cache.has_backlog:
                self._reader.clock.sleep(0.005)
            yield item.span.end

    def give_back(self) -> bool:
        if not self._lock.acquire(blocking=False):
            return False
        self._coming.close()
        self._pieces = deque()
        self._lock.release()
        return True

    def close(self) -> None:
        self._coming.close()
        self._pieces = deque()
        self._hold = None
        self._reader.allowance.note(self, 0)
        super().close()

    def _take_up(self, reader: Reader) -> None:
        self._reader = reader
        self._lock = threading.Lock()
        self._coming: Window[Span] = reader.window(_MOST_SPANS, skip=_is_source_down)
        self._use_noted_at = reader.clock.monotonic()

    def _read_some(self, buffer: memoryview, at: int) -> int:
        piece = self._piece_at(at)
        if piece is None:
            if not self._coming_at(at):
                if size := self._straight_from_copy(buffer, at):
                    return size
                piece = self._piece_from_copy(at, len(buffer))
            piece = piece or self._fetch(at, at + len(buffer))
            self._keep(piece)
        size = min(len(buffer), piece.end - at)
        buffer[:size] = piece.data[at - piece.start : at - piece.start + size]
        return size

    def _piece_at(self, at: int) -> _Piece | None:
        for piece in self._pieces:
            if piece.start <= at < piece.end:
                return piece
        return None

    def _coming_at(self, at: int) -> Span | None:
        if not self._coming:
            return None
        return next((span for span, _ in self._coming.items() if span.start <= at < span.end), None)

    def _keep(self, piece: _Piece) -> None:
        pieces = self._pieces
        pieces.appendleft(piece)
        held = sum([len(one.data) for one in pieces])
        while len(pieces) > _KEPT_PIECES or (held > _KEPT_BYTES and len(pieces) > 1):
            held -= len(pieces.pop().data)
        self._reader.allowance.note(self, held + sum(span.end - span.start for span, _ in self._coming.items()))

    # From the copy

    def _straight_from_copy(self, buffer: memoryview, at: int) -> int:
        size = len(buffer) if at + len(buffer) == self.size else len(buffer) - len(buffer) % RANGE
        return self._from_copy(buffer[:size], at) if size and not at % RANGE else 0

    def _piece_from_copy(self, at: int, wanted: int) -> _Piece | None:
        start = at - at % RANGE
        wanted = 1 if wanted > _MOST_FROM_COPY else max(wanted, min(self._run, _MOST_FROM_COPY))
        data = memoryview(bytearray(min(_round_up(at + wanted, RANGE), self.size) - start))
        size = self._from_copy(data, start)
        return _Piece(start, start + size, data) if size else None

    def _from_copy(self, buffer: memoryview, at: int) -> int:
        reader = self._reader
        size = reader.cache.sharing.read_into(self._copy, buffer, at) if self._copy else 0
        if size and self._copy:
            reader.count(self.target, size, is_hit=True)
            if reader.clock.monotonic() - self._use_noted_at > _NOTE_USE_EVERY:
                self._use_noted_at = reader.clock.monotonic()
                reader.cache.note_use(self._copy.key)
        return size

    # From the source

    def _fetch(self, at: int, end: int) -> _Piece:
        if not self._coming_at(at):
            self._is_finding_hits = False
        span = self._plan(at, end)
        item = self._item(span)
        started = self._coming.take(span)
        is_usable = started and not started.task.exception()  # one that failed with nobody waiting gets another chance
        result = self._wait(item, started.task if started and is_usable else self._reader.task(item))
        self._is_finding_hits = result.is_hit
        self._reader.count(self.target, len(result.value), result.is_hit)
        return _Piece(span.start, span.end, memoryview(result.value))

    def _wait(self, item: RangeItem, task: Any) -> Any:
        try:
            return self._reader.wait(item, task)
        except FileChangedError:
            self._reader.forget(self.target, self.version.tag)
            raise

    def _plan(self, at: int, end: int) -> Span:
        """Get under way what is needed next, and no longer what is not. Returns the span that holds `at`."""
        spans = self._spans_for([Span(at, self._guess_end(end)), *self._expected])
        first = next(spans)
        wanted = [first]
        if not self._is_finding_hits:  # which the reader takes from the copy faster
            room = 0
            for span in itertools.islice(spans, _MOST_SPANS - 1):
                if len(wanted) == 1:
                    room = min(self._reader.allowance.read_ahead_for(self), _MOST_AHEAD * items.BLOCK_SIZE)
                room -= span.end - span.start
                if room < 0:
                    break
                wanted.append(span)
            self._coming.discard([span for span, _ in self._coming.items() if span not in wanted])
        if len(wanted) > 1:
            self._coming.add((span, self._item(span)) for span in wanted)
        return first

    def _guess_end(self, end: int) -> int:
        """It moves in steps, so that a reader that takes little at a time does not fetch little at a time."""
        if self._streak < _STREAK or self._run < RANGE:
            return end
        ahead = min(_GROWTH * self._run, _MOST_AHEAD * items.BLOCK_SIZE)
        step = min(1 << ahead.bit_length() - 2, items.BLOCK_SIZE)
        return (end + ahead) // step * step

    def _spans_for(self, regions: Sequence[Span]) -> Iterator[Span]:
        """Those that cover these regions, none across the edge of a block. Any that are under way are used."""
        source = self.target.route.source
        unit = _round_up(source.backend.least_range if source else 1, RANGE)
        covered_to = 0
        for region in regions:
            at = max(region.start, covered_to)
            while at < min(region.end, self.size):
                start = max(at - at % unit, covered_to)
                edge = _round_up(at + 1, items.BLOCK_SIZE)
                span = self._coming_at(at) or Span(start, min(_round_up(region.end, unit), edge, self.size))
                yield span
                at = covered_to = span.end

    def _item(self, span: Span, only_to_store: bool = False) -> RangeItem:
        return RangeItem(self.target, self.version, span, self.handle, self.is_bypassed, only_to_store)


def _round_up(number: int, unit: int) -> int:
    return number + -number % unit


def _is_source_down(item: Item[Any]) -> bool:
    source = item.target.route.source
    return source is not None and source.health.is_down
