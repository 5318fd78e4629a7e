"""The one owner of this process's threads, locks, descriptors and clients. It is built on first use."""

import contextlib
import errno
import os
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

from .._base import handover, settings
from .._base.descriptor import Descriptor
from .._base.errors import SourceUnavailableError
from .._base.job import Job, log
from .._base.mounts import MountTable
from .._base.options import Policy
from .._base.pages import shared_folder
from .._base.settings import Settings
from .._base.system import user
from .._base.threads import is_ours, obstacles, try_thread
from .._cache import place
from .._cache.cache import Cache
from .._cache.loans import Loans
from .._source import urls
from .reader import Reader
from .routes import Router

T = TypeVar("T")


class Process:
    def __init__(self, config: Settings, before: "Process | None", forked: bool) -> None:
        self.settings = config
        self.user = user()
        #: If the program closes this, it has most likely closed all our descriptors, and so ended our locks.
        self.sentinel = Descriptor(os.devnull)
        self.table: MountTable = MountTable(before.table.used if before else None)
        is_same = before is not None and not forked and before.is_intact()
        self.job: Job = before.job if before and is_same else Job(handover.values["job"], shared_folder(self.table))
        self.place = place.choose(config.for_cache(), self.table)
        self.cache_settings = self.place.settings
        self.cache = Cache(self.place, self.job)
        self.loans = Loans(self.place.folder, self.job)
        self.router = Router(config, self.table, self.job, self.loans.unnamed)
        self.reader = Reader(self.cache, self.job, self.table)
        #: For signal handlers and finalisers that cannot use this one, by what is in their way.
        self.spares: dict[tuple[object, ...], Process] = {}

    def is_intact(self) -> bool:
        """After `setuid`, the cache and what was read ahead are another user's."""
        return self.user == user() and self.sentinel.is_open()

    def loans_in_memory(self) -> Loans:
        return Loans(place.memory_folder(self.table), self.job, only_there=True)


_current: Process | None = None
_before: Process | None = None
_forked = False
_builders: set[int] = set()  # threads
_lock = threading.RLock()
# A parent's clients must not be collected in its child: closing them would cut the parent's connections.
# Nor must those whose descriptors the program has closed, as the numbers are now its own.
_inherited: list[object] = []


def current() -> Process:
    owner = _current
    if owner is None or not owner.is_intact():
        owner = _build()
    in_the_way = obstacles()
    return _spare(owner, in_the_way) if in_the_way else owner


def is_current(owner: Process) -> bool:
    """For finalisers, which may run on any thread and so must not build one."""
    return owner is _current


def is_own_call() -> bool:
    """For the functions that `install` replaces, which our own threads, and building a process, call too."""
    return is_ours() or threading.get_ident() in _builders


def mount_table() -> MountTable:
    """It may be used under any lock, so it needs no spare."""
    return (_current or _build()).table


def configure(changes: Settings) -> None:
    global _current, _before
    with _lock:
        _working_folders()
        handover.values["configured"] = changes.over(handover.values.get("configured", Settings()))
        handover.values.pop("settings", None)
        _current, _before = None, _current or _before


def _build() -> Process:
    global _current, _before, _forked
    with _lock:
        if _current is not None and _current.is_intact():
            return _current
        _current, _before = None, _current or _before
        if _before and not _before.sentinel.is_open():
            _inherited.append(_before)
            if not _forked:  # or the loop is a new one already
                _inherited.append(urls.abandon_event_loop())
        with _building():
            if "settings" not in handover.values:
                loaded = _patiently(lambda: settings.load(_working_folders()), "the config file")
                handover.values["settings"] = handover.values.get("configured", Settings()).over(loaded)
            owner = Process(handover.values["settings"], _before, _forked)
        _current, _before, _forked = owner, None, False
        return owner


def _spare(owner: Process, key: tuple[object, ...]) -> Process:
    """One with locks and threads of its own."""
    if key not in owner.spares:
        with _building():
            owner.spares[key] = Process(owner.settings, owner, forked=False)
    return owner.spares[key]


@contextlib.contextmanager
def _building() -> Iterator[None]:
    _builders.add(threading.get_ident())
    try:
        yield
    finally:
        _builders.discard(threading.get_ident())


def _working_folders() -> list[str]:
    """Those in which steadyfs has been set up, the latest first. A chdir must not lose the config file."""
    folders: list[str] = handover.values.setdefault("folders", [])
    with contextlib.suppress(OSError):  # it has been deleted
        folders[:] = dict.fromkeys([os.getcwd(), *folders])
    return folders or [os.curdir]


def _patiently(action: Callable[[], T], what: str) -> T:
    """The working folder and the home folder may be on a mount that hangs."""
    outcome: list[T | Exception] = []

    def attempt() -> None:
        try:
            outcome.append(action())
        except Exception as error:
            outcome.append(error)

    if (thread := try_thread(attempt)) is None:
        return action()
    thread.join(Policy.timeout)
    if not outcome:
        log.warning("steadyfs: still looking for %s; the working folder or the home folder is not answering", what)
        thread.join(Policy.give_up_after)
    if not outcome:
        raise SourceUnavailableError(errno.ETIMEDOUT, f"Cannot read {what}. Set STEADYFS_CONFIG to a local file.")
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0]


def _start_afresh() -> None:
    global _current, _before, _forked, _lock
    _inherited.append(_current)
    _builders.clear()
    for parents in filter(None, [_current, _before]):
        parents.loans.disown()
    _current, _before, _forked, _lock = None, _current or _before, True, threading.RLock()


handover.on_arrival.append(_start_afresh)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
