"""The one owner of this process's threads, locks, descriptors and clients. It is built on first use."""

import errno
import os
import threading
from collections.abc import Callable
from typing import TypeVar

from .._base import handover, settings
from .._base.errors import SourceUnavailableError
from .._base.job import Job, log
from .._base.mounts import MountTable
from .._base.options import Policy
from .._base.settings import Settings
from .._base.threads import start_thread
from .._cache import place
from .._cache.cache import Cache
from .._cache.loans import Loans
from .reader import Reader
from .routes import Router

T = TypeVar("T")


class Process:
    def __init__(self, config: Settings, before: "Process | None", forked: bool) -> None:
        self.settings = config
        self.job: Job = before.job if before and not forked else Job(handover.values["job"])
        self.table: MountTable = MountTable(before.table.used if before else None)
        self.cache_settings = config.for_cache()
        folder = place.cache_folder(self.cache_settings, self.table)
        self.cache = Cache(folder, self.cache_settings, self.job)
        self.loans = Loans(folder, self.job)
        self.router = Router(config, self.table, self.job, self.loans.unnamed)
        self.reader = Reader(self.cache, self.job)


_current: Process | None = None
_before: Process | None = None
_forked = False
_builder = 0
_lock = threading.RLock()
# A parent's clients must not be collected in its child: closing them would cut the parent's connections.
_inherited: list[Process | None] = []


def current() -> Process:
    return _current or _build()


def is_current(owner: Process) -> bool:
    """For finalisers, which may run on any thread and so must not build one."""
    return owner is _current


def unless_building() -> Process | None:
    """For the functions that `install` replaces, which building a process calls too."""
    if _current is None and (_builder == threading.get_ident() or threading.current_thread().name == "steadyfs"):
        return None
    return _current or _build()


def configure(changes: Settings) -> None:
    global _current, _before
    with _lock:
        handover.values["configured"] = changes.over(handover.values.get("configured", Settings()))
        handover.values.pop("settings", None)
        _current, _before = None, _current or _before


def _build() -> Process:
    global _current, _before, _forked, _builder
    with _lock:
        if _current is None:
            _builder = threading.get_ident()
            try:
                if "settings" not in handover.values:
                    loaded = _patiently(settings.load, "the config file")
                    handover.values["settings"] = handover.values.get("configured", Settings()).over(loaded)
                _current = Process(handover.values["settings"], _before, _forked)
            finally:
                _builder = 0
            _before, _forked = None, False
        return _current


def _patiently(action: Callable[[], T], what: str) -> T:
    """The working folder and the home folder may be on a mount that hangs."""
    outcome: list[T | Exception] = []

    def attempt() -> None:
        try:
            outcome.append(action())
        except Exception as error:
            outcome.append(error)

    thread = start_thread(attempt)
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
    for parents in filter(None, [_current, _before]):
        parents.loans.disown()
    _current, _before, _forked, _lock = None, _current or _before, True, threading.RLock()


handover.on_arrival.append(_start_afresh)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
