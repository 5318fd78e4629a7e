"""The read path: look up, check, fetch, keep."""

import math
import time
from functools import partial
from time import monotonic
from typing import IO, Any, NamedTuple

from .._base.board import BYTES_FROM_CACHE, HITS, MISSES, OUTAGE_HITS, READ_AHEAD, WAIT_SECONDS
from .._base.job import Job
from .._cache.cache import Cache, Claim
from .._cache.index import Entry
from .._cache.names import key_of, of_block
from .._cache.store import BLOCK, HEAD, WHOLE, Record
from .._source.backend import Version
from .._source.call import Call, Cancelled, Superseded
from .._source.source import Source
from .advice import SlowChecks
from .ahead import Ahead
from .routes import Target

BLOCK_SIZE = 4 << 20


class Large(NamedTuple):
    """A file that is too large to hold in memory: read by blocks of this version or, if it cannot be, spooled."""

    version: Version
    spool: IO[bytes] | None = None


class Block(NamedTuple):
    version: Version
    number: int


class Got(NamedTuple):
    content: bytes | Large
    hit: bool
    kept: bool = True


class Reader:
    def __init__(self, cache: Cache, job: Job) -> None:
        self._cache = cache
        self._job = job
        self.ahead = Ahead(self._start_ahead)
        #: While this is a list, each file that is read is added to it.
        self.seen: list[Target] | None = None
        self.waited = 0.0
        self._checks = SlowChecks(job)
        self._last_missed = False

    def read(self, target: Target, source: Source) -> bytes | Large:
        call = self.ahead.take(target.name) if self.ahead.pending else None
        if call is not None:
            try:
                got = self.wait(target, source, call, started=True)
                source.counters[READ_AHEAD] += 1
                return got
            except Cancelled:
                pass
        if target.route.policy.revalidate and (found := self._unchecked(target, target.route.policy.revalidate)):
            return self.count(source, found)
        return self.wait(target, source, self.call(target, source))

    def read_again(self, target: Target, source: Source) -> bytes | Large:
        """From the source, past every cache."""
        self.forget(target)
        call = self.call(target, source)
        call.distrust = True
        return self.wait(target, source, call)

    def forget(self, target: Target) -> None:
        if target.route.cached and (entry := self._cache.find(key_of(target.name))):
            self._cache.drop(entry)

    def call(
        self, target: Target, source: Source, block: Block | None = None, urgent: bool = True, insist: bool = False
    ) -> Call[Got]:
        """A call, not yet started, that gets a file or one of its blocks. `insist` makes room for it in the cache."""
        return target.call(partial(self._get, target, source, block, insist), urgent)

    def wait(
        self, target: Target, source: Source, call: Call[Got], started: bool = False, whole: bool = True
    ) -> bytes | Large:
        if call.over and call.error is None:
            return self.count(source, call.result)
        began, instead = monotonic(), partial(self._in_outage, target, source) if whole else None
        try:
            got = source.wait(call, instead) if started else source.run(call, instead)
        finally:
            waited = monotonic() - began
            source.counters[WAIT_SECONDS] += waited
            self.waited += waited
        if got.hit and not started and not source.down:
            self._checks.note(target, waited)
        return self.count(source, got)

    def has_entry(self, target: Target, block: Block | None = None) -> bool:
        return self._cache.find(key_of(_name(target, block))) is not None

    def cached_block(self, target: Target, block: Block) -> Got | None:
        """A block is bound to its version, so it needs no check."""
        key = key_of(_name(target, block))
        entry = self._cache.find(key) if target.route.cached and block.version.settled else None
        return self._load(key, entry) if entry and entry.version == block.version.token else None

    # On the source's threads

    def _get(self, target: Target, source: Source, block: Block | None, insist: bool, call: Call[Got]) -> Got:
        if not target.route.cached:
            return self._fetch(target, source, block, insist, call)
        cache, key = self._cache, key_of(_name(target, block))
        rejected, pause, waited = None, 0.001, False
        overtaking = call.runners > 1  # it must not wait for the claim of the attempt that it races
        claim = cache.claim(key) if self._last_missed else None  # misses come in runs, and this saves each a look
        try:
            while True:
                entry = None if call.distrust else cache.find(key)
                self._last_missed = entry is None
                if entry is not None and entry[:5] != rejected:
                    got = self.cached_block(target, block) if block else self._checked(key, entry, source, call)
                    if got:
                        return got
                    rejected = entry[:5]
                if claim and waited:  # the last holder kept nothing, so taking turns would save nothing
                    claim.release()
                    claim, overtaking = None, True
                if claim or overtaking:
                    return self._fetch(target, source, block, insist, call)
                claim = cache.claim(key)  # and then look once more: its last holder may have just finished
                if not claim:
                    waited = True
                    if call.over:
                        raise Cancelled
                    time.sleep(pause := min(pause * 1.3, 0.05))
        finally:
            if claim:
                claim.release()

    def _checked(self, key: int, entry: Entry, source: Source, call: Call[Got]) -> Got | None:
        now, holds = time.time(), call.policy.revalidate
        call.make_room(entry.size)
        if holds == math.inf or (holds and self._cache.checked_since(entry, now - holds)):
            return self._load(key, entry)
        try:
            same = source.check(call) == entry.version != 0
        except Exception as error:
            if not call.over and not source.passes(error, call):
                self._cache.drop(entry)
            raise
        if not same:
            if entry.version:  # one that cannot be checked stays until it is fetched again, to serve in an outage
                self._cache.drop(entry)
            return None
        return self._load(key, entry, checked=now)

    def _fetch(self, target: Target, source: Source, block: Block | None, insist: bool, call: Call[Got]) -> Got:
        content, record = self._from_source(target, source, block, call)
        if record and not record.version and (entry := self._cache.find(record.key)):
            if not entry.version and self._cache.load(record.key, entry, record.checked) == record.data:
                return Got(content, False)
            self._cache.drop(entry)
        return Got(content, False, record is not None and self._cache.keep(record, insist))

    def _from_source(
        self, target: Target, source: Source, block: Block | None, call: Call[Any]
    ) -> tuple[bytes | Large, Record | None]:
        """The content, and what to keep of it."""
        now, start = time.time(), block.number * BLOCK_SIZE if block else 0
        version, data = source.fetch(call, (start, start + BLOCK_SIZE) if block else None)
        if block and version.token != block.version.token:
            self.forget(target)
            raise Superseded
        if isinstance(data, bytes):
            content: bytes | Large = data
            kind, keep = (BLOCK, block.version.settled) if block else (WHOLE, True)
        else:
            content = Large(version, data)
            kind, keep, data = HEAD, data is None and version.settled, version.size.to_bytes(8, "little")
        if not (keep and target.route.cached):
            return content, None
        name, vouched = _name(target, block), version.token if version.settled else 0
        return content, tuple.__new__(Record, (key_of(name), name, data, vouched, kind, self._job.tag, now, now))

    def fetch_if_missing(self, target: Target, source: Source, call: Call[Any]) -> tuple[Record, Claim] | None:
        """One attempt at a small file that nobody has or is fetching. The caller keeps it, and then ends the claim."""
        key = key_of(target.name)
        if (claim := self._cache.claim(key)) is None:
            return None
        record = None
        try:
            if self._cache.find(key) is None:
                record = self._from_source(target, source, None, call)[1]
        finally:
            if record is None or record.kind != WHOLE:
                claim.release()
        return (record, claim) if record and record.kind == WHOLE else None

    # On the caller's thread

    def _unchecked(self, target: Target, holds: float) -> Got | None:
        """The cached copy, if the source vouched for it within `holds` seconds."""
        key = key_of(target.name)
        entry = self._cache.find(key) if target.route.cached else None
        if entry is None or (holds != math.inf and not self._cache.checked_since(entry, time.time() - holds)):
            return None
        return self._load(key, entry)

    def _in_outage(self, target: Target, source: Source) -> Got | None:
        got = self._unchecked(target, time.time() - self._job.started)
        source.counters[OUTAGE_HITS] += got is not None
        return got

    def _load(self, key: int, entry: Entry, checked: float = 0) -> Got | None:
        data = self._cache.load(key, entry, checked)
        if data is None:
            return None
        if entry.kind == HEAD:
            return Got(Large(Version(entry.version, int.from_bytes(data, "little"))), True)
        return tuple.__new__(Got, (data, True, True))

    def count(self, source: Source, got: Got) -> bytes | Large:
        content, counters = got.content, source.counters
        if type(content) is bytes:
            counters[HITS if got.hit else MISSES] += 1
            if got.hit:
                counters[BYTES_FROM_CACHE] += len(content)
        return content

    def _start_ahead(self, target: Target, source: Source) -> Call[Got] | None:
        frozen = target.route.policy.revalidate == math.inf and target.route.cached
        if source.down or (frozen and self.has_entry(target)):
            return None
        return self.call(target, source, urgent=False)


def _name(target: Target, block: Block | None) -> bytes:
    return target.name if block is None else of_block(target.name, block.number)
