"""The owner of this process's threads, locks, descriptors and clients. Adapters look it up, and pass its parts down."""

import contextlib
import errno
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

from ._base import inherited, locks, settings, threads
from ._base.clock import Clock, Timer
from ._base.descriptor import Descriptor
from ._base.errors import SourceUnavailableError
from ._base.job import Job, log
from ._base.mounts import MountTable
from ._base.options import Policy
from ._base.settings import Settings
from ._base.shared_file import shared_folder
from ._base.system import user
from ._base.threads import Detached, is_ours, obstacles
from ._cache import location
from ._cache.cache import Cache
from ._cache.disk import Disk, StallGuard
from ._cache.temp_files import TempFiles
from ._read.files import Files
from ._read.reader import Reader
from ._read.real_files import RealFiles
from ._read.routing import Router
from ._source import urls
from ._source.mount import descriptors
from ._source.source import Sources


class Runtime:
    def __init__(self, config: Settings, job: Job, table: MountTable, clock: Clock, disk: Disk) -> None:
        self.settings = config
        self.job = job
        self.table = table
        self.clock = clock
        self.disk = disk
        self._user = user()
        #: If the program closes this, it has most likely closed all our descriptors, and so ended our locks.
        self.sentinel = Descriptor(os.devnull)
        self._timer = Timer()
        self.location = location.choose(config.for_cache(), table)
        self.guard = StallGuard(disk, job, self._timer)
        self.cache = Cache(self.location, job, clock, self._timer, self.guard)
        self.temp_files = self._new_temp_files(self.location.folder, only_there=False)
        self.sources = Sources(job, clock, self._timer)
        self.router = Router(config, table, job, self.sources, self.cache, self.temp_files.unnamed)
        self.reader = Reader(self.router, self.cache, job, clock)
        self.files = Files(self.reader, self.temp_files, table, job, clock, self._timer)
        self.real_files = RealFiles(self.reader, job)
        #: For signal handlers and finalisers that cannot use this one, by what is in their way.
        self.spares: dict[tuple[object, ...], Runtime] = {}

    def is_intact(self) -> bool:
        """After `setuid`, the cache and what was read ahead are another user's."""
        return self._user == user() and self.sentinel.is_open()

    def temp_files_in_memory(self) -> TempFiles:
        return self._new_temp_files(location.memory_folder(self.table), only_there=True)

    def _new_temp_files(self, folder: str | None, only_there: bool) -> TempFiles:
        most_in = partial(location.most_for_temp_file, self.location, self.table)
        settings = self.location.settings
        return TempFiles(folder, settings, most_in, self.job, self.clock, self._timer, self.guard, only_there)

    def close(self) -> None:
        """Stop reading ahead, and write what is queued. Reads that are under way go on, and idle threads end."""
        self.files.read_ahead.close()
        self.cache.flush()


@dataclass
class _Process:
    """What lasts from one runtime to the next.

    A runtime that can no longer be used becomes `previous`, until the next has taken over its job and its memory of
    mounts. In a new process that is the parent's, and then the job is joined anew.
    """

    clock: Clock = field(default_factory=Clock)
    disk: Disk = field(default_factory=Disk)
    current: Runtime | None = None
    previous: Runtime | None = None
    is_new: bool = False  # forked or spawned since `previous` was built
    builders: set[int] = field(default_factory=set)  # threads
    lock: threading.RLock = field(default_factory=threading.RLock)  # type: ignore[valid-type, unused-ignore]

    def retire(self) -> None:
        self.previous = self.current or self.previous
        self.current = None


_process = _Process()
# A parent's clients must not be collected in its child: closing them would cut the parent's connections.
# Nor must those whose descriptors the program has closed, as the numbers are now its own.
_never_collected: list[object] = []


def current_runtime() -> Runtime:
    """It is built on first use, and again after `configure`, a fork, `setuid` or `os.closerange`."""
    runtime = _process.current
    if runtime is None or not runtime.is_intact():
        runtime = _rebuild()
    in_the_way = obstacles()
    return _spare(runtime, in_the_way) if in_the_way else runtime


def existing_runtime() -> Runtime | None:
    return _process.current


def mount_table() -> MountTable:
    """It may be used under any lock, so it needs no spare."""
    return (_process.current or _rebuild()).table


def is_own_call() -> bool:
    """For the functions that `install` replaces, which our own threads, and building a runtime, call too."""
    return is_ours() or threading.get_ident() in _process.builders


def configure(changes: Settings) -> None:
    with _process.lock:
        _note_working_folder()
        inherited.state.configured = changes.over(inherited.state.configured)
        inherited.state.settings = None
        retired = _process.current
        _process.retire()
    if retired and not obstacles():
        retired.close()


def start_over(job: str, clock: Clock, disk: Disk) -> None:
    """Leave this job for a new one, with nothing remembered, as if another program had started. Tests begin here."""
    global _process
    if last := _process.current or _process.previous:
        last.close()
        last.job.leave()
    inherited.adopt(inherited.InheritedState(job))
    _process = _Process(clock, disk)
    _never_collected.clear()


def _rebuild() -> Runtime:
    process = _process
    with _building():
        _settings()  # outside the lock, which a finaliser on the thread that loads them may need
    with process.lock:
        if process.current is not None and process.current.is_intact():
            return process.current
        process.retire()
        previous = process.previous
        if previous and not previous.sentinel.is_open():
            _never_collected.append(previous)
            if not process.is_new:  # or the loop is a new one already
                _never_collected.append(urls.abandon_event_loop())
        with _building():
            runtime = _build(_settings(), previous, process.is_new)
        process.current = runtime
        process.previous = None
        process.is_new = False
        return runtime


def _spare(runtime: Runtime, key: tuple[object, ...]) -> Runtime:
    """One with locks and threads of its own."""
    if key not in runtime.spares:
        with _building():
            runtime.spares[key] = _build(runtime.settings, runtime, in_new_process=False)
    return runtime.spares[key]


def _build(config: Settings, previous: Runtime | None, in_new_process: bool) -> Runtime:
    table = MountTable(previous.table.used if previous else None)
    if previous and not in_new_process and previous.is_intact():
        job = previous.job
    else:
        job = Job(inherited.state.job, shared_folder(table))
    return Runtime(config, job, table, _process.clock, _process.disk)


@contextlib.contextmanager
def _building() -> Iterator[None]:
    _process.builders.add(threading.get_ident())
    try:
        yield
    finally:
        _process.builders.discard(threading.get_ident())


def _settings() -> Settings:
    """The working folder and the home folder may be on a mount that hangs, so they are read with a deadline."""
    state = inherited.state
    if state.settings is None:
        loading = Detached(lambda: settings.load(_note_working_folder()))
        if not loading.wait(Policy.timeout):
            silent = "the working folder or the home folder is not answering"
            log.warning("steadyfs: still looking for the config file; %s", silent)
            if not loading.wait(Policy.give_up_after):
                advice = "Set STEADYFS_CONFIG to a local file."
                raise SourceUnavailableError(errno.ETIMEDOUT, f"Cannot read the config file. {advice}")
        state.settings = state.configured.over(loading.result())
    return state.settings


def _note_working_folder() -> list[str]:
    """Returns all that have been noted."""
    state = inherited.state
    with contextlib.suppress(OSError):  # it has been deleted
        state.folders = list(dict.fromkeys([os.getcwd(), *state.folders]))
    return state.folders or [os.curdir]


def _in_new_process() -> None:
    global _process
    parents = _process.current or _process.previous
    _never_collected.append(parents)
    if parents:
        parents.temp_files.disown()
    _process = _Process(_process.clock, _process.disk, previous=parents, is_new=True)


def _after_fork_in_child() -> None:
    threads.after_fork()
    locks.after_fork()
    descriptors.after_fork_in_child()
    _in_new_process()


inherited.on_adoption.append(_in_new_process)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=descriptors.before_fork,
        after_in_parent=descriptors.after_fork_in_parent,
        after_in_child=_after_fork_in_child,
    )
