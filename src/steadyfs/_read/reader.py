"""The read path: look up, check, fetch, keep."""

import math
import threading
import time
from functools import partial
from time import monotonic
from typing import IO, Any, NamedTuple

from .._base.board import BYTES_FROM_CACHE, HITS, MISSES, OUTAGE_HITS, READ_AHEAD, WAIT_SECONDS
from .._base.job import Job
from .._base.mounts import MountTable
from .._cache.cache import Cache, Claim
from .._cache.index import Entry
from .._cache.names import key_of, of_block
from .._cache.store import BLOCK, HEAD, WHOLE, Record
from .._source.backend import Version
from .._source.call import Call, Cancelled, Superseded
from .._source.health import ANSWERED
from .._source.source import Source
from .._source.writes import Watch, Writes
from .advice import SlowChecks
from .ahead import Ahead
from .mappings import Mappings
from .routes import Target

BLOCK_SIZE = 4 << 20
#: Bytes that a job's first check of an entry compares, where the version alone is weak.
_SAMPLE = 8192


class Large(NamedTuple):
    """A file that is too large to hold in memory: read by blocks of this version or, if it cannot be, spooled."""

    version: Version
    spool: IO[bytes] | None = None
    distrust: bool = False  # its blocks, too, must come from the source


class Block(NamedTuple):
    version: Version
    number: int


class Got(NamedTuple):
    content: bytes | Large
    hit: bool
    kept: bool = True
    version: Version | None = None  # None if the source was not asked


class Seen(list[Target]):
    """The files that were read while a thread observed, also by other threads, which may be reading for it."""

    def __init__(self) -> None:
        #: Those that the thread itself read.
        self.own: list[Target] = []


class Reader:
    def __init__(self, cache: Cache, job: Job, table: MountTable) -> None:
        self._cache = cache
        self._job = job
        #: By the identity of the thread that observes.
        self.observers: dict[int, Seen] = {}
        self._writes = Writes()
        self.ahead = Ahead(self._start_ahead, on_idle=self._writes.close)
        self._mappings = Mappings(table)
        self.waited = 0.0
        self._checks = SlowChecks(job)
        self._last_missed = False

    def note(self, target: Target) -> None:
        """Tell the observers that a file is being read."""
        if (seen := self.observers.get(threading.get_ident())) is not None:
            seen.own.append(target)
        for observer in list(self.observers.values()) if seen is None else [seen]:
            observer.append(target)

    def read(self, target: Target, source: Source) -> bytes | Large:
        route = target.route
        got = self._read_ahead(target, source) if self.ahead.pending else None
        if got is None and route.policy.revalidate:
            got = self._unchecked(target, route.policy.revalidate)
        if got is None:
            got = self.wait(target, source, self.call(target, source))
        inode = got.version.inode if got.version else 0
        if route.mount and route.mount.writable and self._mappings.is_writable(target.path, inode):
            return self._past_the_cache(target, source)
        return self.count(source, got)

    def read_again(self, target: Target, source: Source) -> bytes | Large:
        """From the source, past every cache."""
        self.forget(target)
        return self._past_the_cache(target, source)

    def _past_the_cache(self, target: Target, source: Source) -> bytes | Large:
        call = self.call(target, source)
        call.distrust = True
        content = self.count(source, self.wait(target, source, call))
        return content._replace(distrust=True) if isinstance(content, Large) else content

    def _read_ahead(self, target: Target, source: Source) -> Got | None:
        """What was read ahead, unless this machine has written the file since."""
        if (call := self.ahead.take(target.name)) is None:
            return None
        try:
            got = self.wait(target, source, call, started=True)
        except Cancelled:
            return None
        except (FileNotFoundError, PermissionError, NotADirectoryError, IsADirectoryError):
            if call.watch is None or call.watch.is_quiet():
                raise
            return None
        if call.watch and self._may_be_outdated(got, call.watch, target, source):
            self.forget(target)
            return None
        source.counters[READ_AHEAD] += 1
        return got

    def _may_be_outdated(self, got: Got, watch: Watch, target: Target, source: Source) -> bool:
        """Where the watch cannot tell, check again. In an outage, any copy that the job has read will do."""
        content, _, _, version = got
        if version is None or watch.is_quiet():
            return False
        if watch.saw_write() or not version.settled:
            return True

        def has_changed(call: Call[bool]) -> bool:
            now, sample = source.check(call, (0, _SAMPLE) if isinstance(content, bytes) else None)
            begins_otherwise = sample is not None and isinstance(content, bytes) and content[:_SAMPLE] != sample
            return now.token != version.token or begins_otherwise

        return bool(source.run(target.call(has_changed), instead=lambda: False))

    def forget(self, target: Target) -> None:
        if target.route.cached and (entry := self._cache.find(key_of(target.name))):
            self._cache.drop(entry)

    def call(
        self, target: Target, source: Source, block: Block | None = None, urgent: bool = True, insist: bool = False
    ) -> Call[Got]:
        """A call, not yet started, that gets a file or one of its blocks. `insist` makes room for it in the cache."""
        call = target.call(partial(self._get, target, source, block, insist), urgent)
        if urgent and source.backend.hides_writes:
            call.watch = Watch(self._writes)
        return call

    def wait(self, target: Target, source: Source, call: Call[Got], started: bool = False, whole: bool = True) -> Got:
        if call.over and call.error is None:
            return call.result
        began, instead = monotonic(), partial(self._in_outage, target, source) if whole else None
        try:
            got = source.wait(call, instead) if started else source.run(call, instead)
        finally:
            waited = monotonic() - began
            source.counters[WAIT_SECONDS] += waited
            self.waited += waited
        if got.hit and not started and not source.down:
            self._checks.note(target, waited)
        return got

    def has_entry(self, target: Target, block: Block | None = None) -> bool:
        return self._cache.find(key_of(_name(target, block))) is not None

    def cached_block(self, target: Target, block: Block) -> Got | None:
        """A block is bound to its version, so it needs no check."""
        key = key_of(_name(target, block))
        entry = self._find(key, target) if target.route.cached and block.version.settled else None
        return self._load(key, entry) if entry and entry.version == block.version.token else None

    def _find(self, key: int, target: Target) -> Entry | None:
        """The entry, unless this machine has written the file since in a way that a check would miss."""
        source = target.route.source
        written = self._writes.last_change(target.path) if source and source.backend.hides_writes else 0
        entry = self._cache.find(key)
        if entry and written > entry.checked:
            self._cache.drop(entry)
            return None
        return entry

    # On the source's threads

    def _get(self, target: Target, source: Source, block: Block | None, insist: bool, call: Call[Got]) -> Got:
        if not target.route.cached:
            return self._fetch(target, source, block, insist, call)
        cache, key = self._cache, key_of(_name(target, block))
        rejected, pause, waiting_since = None, 0.001, 0.0
        overtaking = call.alone or call.runners > 1  # it must not wait for the claim of the attempt that it races
        claim = cache.claim(key) if self._last_missed else None  # misses come in runs, and this saves each a look
        try:
            while True:
                entry = None if call.distrust else self._find(key, target)
                self._last_missed = entry is None
                if entry is not None and entry[:5] != rejected:
                    got = self.cached_block(target, block) if block else self._checked(key, entry, target, source, call)
                    if got:
                        return got
                    rejected = entry[:5]
                if claim and waiting_since:  # the last holder kept nothing, so taking turns would save nothing
                    claim.release()
                    claim, overtaking = None, True
                if claim or overtaking:
                    return self._fetch(target, source, block, insist, call)
                claim = cache.claim(key)  # and then look once more: its last holder may have just finished
                if not claim:
                    waiting_since = waiting_since or monotonic()
                    overtaking = cache.is_claim_idle(key, _is_overdue(waiting_since, source, call))
                    if call.over:
                        raise Cancelled
                    time.sleep(0 if overtaking else (pause := min(pause * 1.3, 0.05)))
        finally:
            if claim:
                claim.release()

    def _checked(self, key: int, entry: Entry, target: Target, source: Source, call: Call[Got]) -> Got | None:
        now = time.time()
        call.make_room(entry.size)
        if self._cache.is_trusted(entry, call.policy.revalidate):
            return self._load(key, entry)
        is_first = not self._cache.was_checked_last(entry)
        try:
            version, sample = source.check(call, (0, _SAMPLE) if is_first and entry.kind == WHOLE else None)
        except Exception as error:
            if not call.over and not source.passes(error, call):
                self._cache.doubt(entry)  # an expired token says nothing against the copy
            raise
        same = version.token == entry.version != 0
        if same and is_first and version.weak:
            if entry.kind == HEAD:
                self._compare_blocks(target, version, source, call)
            else:
                same = self._begins_with(key, entry, sample)
        if not same:
            if entry.version:  # one that cannot be checked stays until it is fetched again, to serve in an outage
                self._cache.drop(entry)
            return None
        return self._load(key, entry, now, version)

    def _begins_with(self, key: int, entry: Entry, sample: bytes | None) -> bool:
        return sample is None or (self._cache.load(key, entry) or b"")[:_SAMPLE] == sample

    def _compare_blocks(self, target: Target, version: Version, source: Source, call: Call[Got]) -> None:
        """Drop a large file's cached blocks if the first of them is another file's."""
        keys = enumerate(key_of(of_block(target.name, number)) for number in range(-(-version.size // BLOCK_SIZE)))
        blocks = ((number, key, entry) for number, key in keys if (entry := self._cache.find(key)))
        blocks = ((number, key, entry) for number, key, entry in blocks if entry.version == version.token)
        for number, key, entry in blocks:
            start = number * BLOCK_SIZE
            if self._begins_with(key, entry, source.check(call, (start, start + _SAMPLE)).sample):
                return
            for _, _, other in [(number, key, entry), *blocks]:
                self._cache.drop(other)

    def _fetch(self, target: Target, source: Source, block: Block | None, insist: bool, call: Call[Got]) -> Got:
        content, version, record = self._from_source(target, source, block, call)
        if record and record.kind == HEAD and version.weak:
            self._compare_blocks(target, version, source, call)
        if record and (call.distrust or not record.version) and (entry := self._cache.find(record.key)):
            if entry.version == record.version and self._cache.load(record.key, entry, record.checked) == record.data:
                return Got(content, False, True, version)
            self._cache.drop(entry)
        return Got(content, False, record is not None and self._cache.keep(record, insist), version)

    def _from_source(
        self, target: Target, source: Source, block: Block | None, call: Call[Any]
    ) -> tuple[bytes | Large, Version, Record | None]:
        """The content, its version, and what to keep of it."""
        now, start = time.time(), block.number * BLOCK_SIZE if block else 0
        version, data, secret = source.fetch(call, (start, start + BLOCK_SIZE) if block else None)
        if block and version.token != block.version.token:
            self.forget(target)
            raise Superseded
        if isinstance(data, bytes):
            content: bytes | Large = data
            kind, keep = (BLOCK, block.version.settled) if block else (WHOLE, True)
        else:
            content = Large(version, data)
            kind, keep, data = HEAD, data is None and version.settled, version.size.to_bytes(8, "little")
        if secret or not (keep and target.route.cached):
            return content, version, None
        name, vouched = _name(target, block), version.token if version.settled else 0
        record = (key_of(name), name, data, vouched, kind, self._job.tag, now, time.time())
        return content, version, tuple.__new__(Record, record)

    def fetch_if_missing(self, target: Target, source: Source, call: Call[Any]) -> tuple[Record, Claim] | None:
        """One attempt at a small file that nobody has or is fetching. The caller keeps it, and then ends the claim."""
        key = key_of(target.name)
        if (claim := self._cache.claim(key)) is None:
            return None
        record = None
        try:
            if self._cache.find(key) is None:
                record = self._from_source(target, source, None, call)[-1]
        finally:
            if record is None or record.kind != WHOLE:
                claim.release()
        return (record, claim) if record and record.kind == WHOLE else None

    # On the caller's thread

    def _unchecked(self, target: Target, holds: float) -> Got | None:
        """The cached copy, if the source vouched for it within `holds` seconds."""
        key = key_of(target.name)
        entry = self._find(key, target) if target.route.cached else None
        if entry is None or not self._cache.is_trusted(entry, holds):
            return None
        return self._load(key, entry)

    def _in_outage(self, target: Target, source: Source) -> Got | None:
        got = self._unchecked(target, time.time() - self._job.started)
        source.counters[OUTAGE_HITS] += got is not None
        return got

    def _load(self, key: int, entry: Entry, checked: float = 0, version: Version | None = None) -> Got | None:
        data = self._cache.load(key, entry, checked)
        if data is None:
            return None
        if entry.kind == HEAD:
            return Got(Large(Version(entry.version, int.from_bytes(data, "little"))), True, True, version)
        return tuple.__new__(Got, (data, True, True, version))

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
        call = self.call(target, source, urgent=False)
        if target.route.mount:
            call.watch = Watch(self._writes)
        return call


def _is_overdue(waiting_since: float, source: Source, call: Call[Got]) -> bool:
    """Whether the mount answers, and yet a claim has been held until shortly before a second attempt is due."""
    timeout = call.policy.timeout
    return monotonic() - waiting_since >= 0.8 * timeout and source.health.state[ANSWERED] > waiting_since + timeout / 2


def _name(target: Target, block: Block | None) -> bytes:
    return target.name if block is None else of_block(target.name, block.number)
