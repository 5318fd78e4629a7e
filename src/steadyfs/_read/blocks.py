"""Reading a large file block by block, all of one version, with the coming blocks fetched in parallel."""

import errno
import threading
from collections.abc import Iterator, Sequence

from .._base.system import pread
from .._source.call import Call, Superseded
from .._source.source import Source
from . import process
from .reader import BLOCK_SIZE, Block, Got, Large
from .routes import Target

MOST_AHEAD = 8
_KEPT = 3  # blocks, for readers that hop between an index and the data


class FileChangedError(OSError):
    """Raised with ESTALE, as NFS does for a file that is replaced while it is open."""


class Blocks:
    def __init__(self, target: Target, large: Large) -> None:
        self.size = large.version.size
        self.inode = large.version.inode
        vouched = large.version.token and large.version.settled and not large.distrust
        #: The same for the same bytes. None if the source cannot vouch for that.
        self.identity = (target.name, large.version.token) if vouched else None
        self._target = target
        self._large = large
        self._distrust = large.distrust
        self._owner = process.current()
        self._lock = threading.Lock()
        self._kept: dict[int, bytes] = {}
        self._coming: dict[int, Call[Got]] = {}
        self._last, self._streak = -1, 0

    def __iter__(self) -> Iterator[bytes]:
        numbers = self.covering(0, self.size)
        return (self.get(number, numbers[number + 1 :]) for number in numbers)

    def covering(self, start: int, end: int) -> range:
        end = min(end, self.size)
        return range(start // BLOCK_SIZE, -(-end // BLOCK_SIZE) if start < end else 0)

    def get(self, number: int, then: Sequence[int]) -> bytes:
        """`then` are the blocks that the caller is known to read next."""
        if self._large.spool is not None:
            return pread(self._large.spool.fileno(), BLOCK_SIZE, number * BLOCK_SIZE)
        if (block := self._kept.get(number)) is not None:
            return block
        if self._owner is not process.current():  # after a fork, the threads and the lock are the parent's
            self._owner, self._lock, self._coming = process.current(), threading.Lock(), {}
            self._target = self._owner.router.relocate(self._target)
        with self._lock:
            try:
                block = self._fetch(number, then)
            except Superseded:
                words = "The file changed while it was being read; open it again"
                raise FileChangedError(errno.ESTALE, words, self._target.shown) from None
            self._kept[number] = block
            if len(self._kept) > _KEPT:
                del self._kept[next(iter(self._kept))]
            return block

    def close(self) -> None:
        if process.is_current(self._owner):
            for call in self._coming.values():
                call.cancel()
        self._coming, self._kept = {}, {}
        if self._large.spool is not None:
            self._large.spool.close()

    def _fetch(self, number: int, then: Sequence[int]) -> bytes:
        reader, target, source = self._owner.reader, self._target, self._target.route.source
        assert source is not None
        self._streak = self._streak + 1 if number == self._last + 1 else 1
        self._last = number
        call = self._coming.pop(number, None)
        got = None if call or self._distrust else reader.cached_block(target, Block(self._large.version, number))
        if call is None and got is None:
            call = self._start(source, number, urgent=True)
        # Read ahead only for a reader that has shown that it reads on, and further the longer it does.
        following = self.covering(number * BLOCK_SIZE, self.size)[1 : 2 ** min(self._streak - 1, 8)]
        wanted = [other for other in [*then[:MOST_AHEAD], *following] if other != number and other not in self._kept]
        wanted = list(dict.fromkeys(wanted))[:MOST_AHEAD]
        for stray in [other for other in self._coming if other not in wanted]:
            self._coming.pop(stray).cancel()
        for other in wanted:
            if other not in self._coming and not source.down:
                self._coming[other] = self._start(source, other, urgent=False)
        if call and call.error and not call.urgent:  # it failed with nobody waiting
            call = self._start(source, number, urgent=True)
        if got is None:
            assert call is not None
            got = reader.wait(target, source, call, True, whole=False)
        block = reader.count(source, got)
        assert isinstance(block, bytes)
        return block

    def _start(self, source: Source, number: int, urgent: bool) -> Call[Got]:
        call = self._owner.reader.call(self._target, source, Block(self._large.version, number), urgent)
        call.distrust = self._distrust
        source.pool.submit(call)
        return call
