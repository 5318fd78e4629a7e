"""One process's share of a prewarm: it keeps a window of calls on the read path."""

import contextlib
import errno
import io
import math
import os
import queue
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

from .._read import process, tree
from .._read.ahead import Budget
from .._read.reader import BLOCK_SIZE, Block, Got, Large
from .._read.routes import Target
from .._source.call import Call, Cancelled, Superseded
from .._source.source import Source
from .express import Express
from .report import Report

#: Hands over what has been done, and any listed names that turned out to be folders. If asked, it returns more
#: paths: an empty list when there are none just now, None when there will be no more.
Exchange = Callable[[Report, list[str], bool], list[str] | None]

_MEMORY = 32 << 20
_WINDOW = 256
_TICK = 0.1


@dataclass(frozen=True)
class Options:
    jobs: int | None = None
    rate: float | None = None
    dry_run: bool = False
    check_images: bool = False


class _Outcome(NamedTuple):
    size: int
    hit: bool
    kept: bool
    large: Large | None = None
    sound: bool = False


@dataclass(slots=True)
class _File:
    target: Target
    source: Source
    calls: int = 1  # that are still to finish
    hit: bool = True
    kept: bool = True
    sound: bool = False
    error: Exception | None = None


class _DoesNotFit(Cancelled):
    pass


class Lane:
    def __init__(self, options: Options, exchange: Exchange) -> None:
        self._options = options
        self._plain = options == Options()
        self._exchange = exchange
        self._owner = process.current()
        self._report = Report()
        self._folders: list[str] = []
        self._paths: deque[str] = deque()
        self._waiting: deque[tuple[_File, Block | None]] = deque()
        self._running: dict[Call[Any], tuple[_File, Block | None]] = {}
        self._finished: queue.SimpleQueue[Call[Any]] = queue.SimpleQueue()
        self._budget = Budget(_MEMORY)
        self._refused = math.inf  # the smallest size that found no room
        self._express: Express | None = None
        self._express_credit, self._express_rests = 32, 0
        self._began, self._spent, self._typical = monotonic(), 0, 0

    def run(self) -> None:
        # Once it has freed a block this large, glibc stops handing each batch's memory back to the kernel.
        bytes(_MEMORY // 2)
        more, exchanged = True, monotonic()
        try:
            while more or self._paths or self._waiting or self._running or self._in_express():
                wanted = more and len(self._paths) < _WINDOW
                if wanted or monotonic() - exchanged > _TICK:
                    paths = self._hand_over(wanted)
                    self._paths += paths or ()
                    more &= not wanted or paths is not None
                    if monotonic() - exchanged > _TICK:
                        exchanged = monotonic()
                        self._supervise()
                self._start_more()
                self._tend_express()
                self._collect()
            self._hand_over(False)
        finally:
            if self._express:
                self._express.close()
            for call in self._running:
                call.cancel()

    def _in_express(self) -> int:
        return len(self._express.files) if self._express else 0

    def _by_express(self, target: Target, source: Source) -> bool:
        if self._express_rests or source.down or self._refused < math.inf or not self._plain:
            self._express_rests = max(self._express_rests - 1, 0)
            return False
        if self._express is None or (self._express.source is not source and not self._express.files):
            if self._express:
                self._express.close()
            self._express = Express(source, target.route.mount is not None)
        if self._express.source is source:
            self._express.put(target)
        return self._express.source is source

    def _tend_express(self) -> None:
        if (express := self._express) is None:
            return
        fetched, handed_back = express.tend()
        self._waiting += ((_File(target, express.source), None) for target in handed_back)
        for size, kept in fetched:
            self._report.fetched_bytes += size * kept
            self._report.fetched += kept
            self._report.did_not_fit += not kept
            self._refused = self._refused if kept else min(self._refused, size)
        # Where most files need a call of their own, trying them here first would only add a round trip to each.
        self._express_credit = min(self._express_credit + len(fetched) - len(handed_back), 32)
        if express.stalled or self._express_credit < 0 or self._refused < math.inf:
            self._waiting += ((_File(target, express.source), None) for target in express.close())
            self._express, self._express_rests, self._express_credit = None, 16 * _WINDOW, 32

    def _hand_over(self, wanted: bool) -> list[str] | None:
        report, self._report, folders, self._folders = self._report, Report(), self._folders, []
        return self._exchange(report, folders, wanted)

    def _start_more(self) -> None:
        for _ in range(_WINDOW):
            if not (self._waiting or self._paths) or not self._has_room():
                return
            if self._waiting:
                self._start(*self._waiting.popleft())
            elif self._in_express() < _WINDOW:
                self._begin(self._paths.popleft())
            else:
                return

    def _has_room(self) -> bool:
        running, rate = len(self._running), self._options.rate
        allowed = rate * (monotonic() - self._began) if rate else math.inf
        if self._spent + running * self._typical > allowed or (rate and running and not self._typical):
            return False
        return running < (self._options.jobs or _WINDOW) and self._budget.has_room(running)

    def _begin(self, path: str) -> None:
        try:
            target = self._owner.router.locate(path)
            if target.route.source and target.route.cached:
                source = target.route.source
                if not self._by_express(target, source):
                    self._start(_File(target, source), None)
            elif tree.info(target)["type"] == "directory":
                self._folders.append(path)
            else:
                self._check_image(target)
                self._report.not_cacheable += 1
        except (OSError, ValueError, ImportError) as error:
            self._report.fail(path, error)

    def _start(self, file: _File, block: Block | None) -> None:
        call: Call[Any] = self._owner.reader.call(file.target, file.source, block, urgent=False, insist=True)
        call.work = partial(self._look, file) if self._options.dry_run else partial(self._warm, file, block, call.work)
        call.reserve, call.on_done = partial(self._reserve, file, block), self._finished.put
        self._running[call] = file, block
        file.source.pool.submit(call)

    def _supervise(self) -> None:
        for call, (file, _) in list(self._running.items()):
            try:
                if not call.over:
                    file.source.supervise(call)
            except OSError as error:
                call.finish(error=error)

    def _collect(self) -> None:
        if not self._options.jobs and len(self._running) > _WINDOW * 3 // 4:
            time.sleep(0.004)  # waking for each file would cost as much as storing it
        with contextlib.suppress(queue.Empty):
            call = self._finished.get(timeout=0.002)
            while True:
                self._budget.release(call)
                self._count(call, *self._running.pop(call))
                call = self._finished.get_nowait()

    def _count(self, call: Call[_Outcome], file: _File, block: Block | None) -> None:
        if type(call.error) is Cancelled:  # for want of memory
            self._waiting.append((file, block))
            return
        file.calls -= 1
        if isinstance(call.error, _DoesNotFit):
            file.kept = False
        elif isinstance(call.error, Exception):
            file.error = ValueError("It changed meanwhile") if isinstance(call.error, Superseded) else call.error
        else:
            self._add(file, call.result)
        if not file.calls:
            self._finish(file)

    def _add(self, file: _File, outcome: _Outcome) -> None:
        file.hit &= outcome.hit
        file.kept &= outcome.kept
        file.sound = outcome.sound
        if not outcome.hit:
            self._spent, self._typical = self._spent + outcome.size, outcome.size or self._typical
            self._report.fetched_bytes += outcome.size * outcome.kept
        self._typical = self._typical or 1
        if outcome.large and outcome.kept:
            version = outcome.large.version
            file.kept = version.size <= self._owner.cache.max_size
            file.calls = -(-version.size // BLOCK_SIZE) * file.kept
            self._waiting += ((file, Block(version, number)) for number in range(file.calls))

    def _finish(self, file: _File) -> None:
        if isinstance(file.error, IsADirectoryError):
            self._folders.append(file.target.path)
            return
        try:
            if file.error is not None:
                raise file.error
            if not file.sound:
                self._check_image(file.target)
        except Exception as error:  # one bad file stops nothing
            self._report.fail(file.target.shown, error)
            return
        self._report.did_not_fit += not file.kept
        self._report.already_cached += file.kept and file.hit
        self._report.fetched += file.kept and not file.hit

    def _check_image(self, target: Target) -> None:
        if self._is_image_to_check(target):
            from .._image import load_image

            load_image(target.path, None)

    def _is_image_to_check(self, target: Target) -> bool:
        if not self._options.check_images or self._options.dry_run:
            return False
        from PIL import Image

        kind = Image.registered_extensions().get(os.path.splitext(target.shown)[1].lower())
        return kind in Image.OPEN and kind not in ("BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF")  # known, not decoded

    # On the source's threads

    def _warm(self, file: _File, block: Block | None, get: Callable[[Call[Any]], Got], call: Call[Any]) -> _Outcome:
        content, hit, kept, _ = get(call)
        if isinstance(content, Large):
            if content.spool:
                content.spool.close()
            return _Outcome(0, hit, kept, content)
        if not kept:
            self._refused = min(self._refused, len(content))
        sound = False
        if block is None and self._is_image_to_check(file.target):
            from PIL import Image

            with contextlib.suppress(Exception):  # `_check_image` has the last word
                sound = Image.open(io.BytesIO(content)).load() is not None
        return _Outcome(len(content), hit, kept, sound=sound)

    def _look(self, file: _File, call: Call[Any]) -> _Outcome:
        info = file.source.info(call, True)
        if info["type"] == "directory":
            raise IsADirectoryError(errno.EISDIR, "")
        return _Outcome(info["size"] or 0, self._owner.reader.has_entry(file.target), True)

    def _reserve(self, file: _File, block: Block | None, call: Call[Any], size: int) -> None:
        """Once the cache is full, what could not be kept is not transferred, unless it is to be decoded."""
        futile = size >= self._refused and not self._options.check_images
        if futile and not self._owner.reader.has_entry(file.target, block):
            raise _DoesNotFit
        self._budget.reserve(call, size)
