"""Reading a large file block by block, all of one version, with the coming blocks fetched in parallel."""

import io
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from .._source.backend import Span, Version
from .._source.task import Task
from . import items
from .content import Content
from .items import BlockItem, FileChangedError, Item, Result
from .reader import Reader
from .routing import Target
from .window import Window

_MOST_AHEAD = 8
_SPANS_AHEAD = 4 * _MOST_AHEAD
_KEPT = 3  # blocks, for readers that hop between an index and the data


class InBlocks(Content):
    def __init__(self, reader: Reader, target: Target, version: Version, bypass_cache: bool) -> None:
        self.target = target
        self.size = version.size
        self._version = version
        self._bypass_cache = bypass_cache
        self._reader = reader
        self._lock = threading.Lock()
        self._coming: Window[int] = reader.window(_MOST_AHEAD, skip=_is_source_down)
        self._kept: dict[int, bytes] = {}  # the oldest first
        self._last_number = -1
        self._streak = 0  # blocks read one after another

    @property
    def identity(self) -> object:
        is_vouched_for = self._version.tag and self._version.trusted and not self._bypass_cache
        return (self.target.cache_name, self._version.tag) if is_vouched_for else None

    @property
    def inode(self) -> int:
        return self._version.inode

    def use(self, reader: Reader) -> None:
        if reader is not self._reader:  # after a fork, the threads and the lock are the parent's
            self._reader = reader
            self._lock = threading.Lock()
            self._coming = reader.window(_MOST_AHEAD, skip=_is_source_down)
            self.target = reader.router.relocate(self.target)

    def read_at(self, span: Span, then: Sequence[int] = ()) -> bytes:
        """`then` are the blocks that the caller reads afterwards."""
        whole = io.BytesIO()  # hands its buffer over without the copy that joining the blocks would make
        whole.writelines(self._parts(span, then))
        return whole.getvalue()

    def read_into(self, buffer: memoryview, offset: int) -> int:
        filled = 0
        for part in self._parts(Span(offset, offset + len(buffer)), then=()):
            buffer[filled : filled + len(part)] = part
            filled += len(part)
        return filled

    def read_spans(self, spans: list[Span]) -> list[bytes]:
        """In the order of the file, while the blocks of the coming spans are fetched."""
        ordered = sorted(set(spans))
        parts = {}
        for following, span in enumerate(ordered, 1):
            coming_spans = ordered[following : following + _SPANS_AHEAD]
            then = [number for coming in coming_spans for number in self._covering(coming)[:_MOST_AHEAD]]
            parts[span] = self.read_at(span, list(dict.fromkeys(then)))
        return [parts[span] for span in spans]

    def chunks(self) -> Iterator[bytes]:
        numbers = self._covering(Span(0, self.size))
        for number in numbers:
            yield self._block(number, numbers[number + 1 :])

    def close(self) -> None:
        self._coming.close()
        self._kept = {}

    def _covering(self, span: Span) -> range:
        return items.blocks_covering(span.start, min(span.end, self.size))

    def _parts(self, span: Span, then: Sequence[int]) -> Iterator[memoryview]:
        numbers = self._covering(span)
        for following, number in enumerate(numbers, 1):
            block = self._block(number, [*numbers[following : following + _MOST_AHEAD], *then])
            start = number * items.BLOCK_SIZE
            yield memoryview(block)[max(span.start - start, 0) : span.end - start]

    def _block(self, number: int, then: Sequence[int]) -> bytes:
        """`then` are the blocks that the caller is known to read next."""
        block = self._kept.get(number)
        if block is None:
            with self._lock:
                block = self._kept[number] = self._read(number, then)
                if len(self._kept) > _KEPT:
                    del self._kept[next(iter(self._kept))]
        return block

    def _read(self, number: int, then: Sequence[int]) -> bytes:
        item = self._item(number)
        under_way = self._begin(number, item)
        self._read_ahead(number, then)
        try:
            result = under_way if isinstance(under_way, Result) else self._reader.wait(item, under_way)
        except FileChangedError:
            self._reader.forget(self.target)
            raise
        self._reader.count(self.target, result)
        return result.value

    def _begin(self, number: int, item: BlockItem) -> Result[bytes] | Task[Result[bytes]]:
        started = self._coming.take(number)
        if started and not started.task.exception():  # one that failed with nobody waiting gets another chance
            return started.task
        if hit := self._reader.hits.unchecked(item, holds=0):
            return hit
        task = self._reader.task(item)
        task.start()
        return task

    def _read_ahead(self, number: int, then: Sequence[int]) -> None:
        """Beyond `then`, only for a reader that has shown that it reads on, and further the longer it does."""
        self._streak = self._streak + 1 if number == self._last_number + 1 else 1
        self._last_number = number
        rest = self._covering(Span(number * items.BLOCK_SIZE, self.size))
        guessed = rest[1 : 2 ** min(self._streak - 1, _MOST_AHEAD)]
        candidates = dict.fromkeys([*then[:_MOST_AHEAD], *guessed])
        wanted = [other for other in candidates if other != number and other not in self._kept][:_MOST_AHEAD]
        self._coming.discard([other for other, _ in self._coming.items() if other not in wanted])
        self._coming.add((other, self._item(other)) for other in wanted)

    def _item(self, number: int) -> BlockItem:
        return BlockItem(self.target, self._version, number, bypass_cache=self._bypass_cache)


def _is_source_down(item: Item[Any]) -> bool:
    source = item.target.route.source
    return source is not None and source.health.is_down
