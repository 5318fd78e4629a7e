"""Seeing which files a piece of code reads, as the loader must to predict those of the next sample."""

import threading
from collections.abc import Callable

from .routing import Target


class Observation:
    """The files that are read inside its block."""

    __slots__ = ("_observers", "_on_first_read", "files", "own_files")

    def __init__(self, observers: Observers, on_first_read: Callable[[Target], None] | None) -> None:
        self._observers = observers
        self._on_first_read = on_first_read
        #: Also by threads that observe nothing themselves, which may be reading for this one.
        self.files: list[Target] = []
        #: By the thread that observes.
        self.own_files: list[Target] = []

    def __enter__(self) -> Observation:
        self._observers.by_thread[threading.get_ident()] = self
        return self

    def __exit__(self, *_: object) -> None:
        self._observers.by_thread.pop(threading.get_ident(), None)

    def add(self, target: Target) -> None:
        self.files.append(target)
        if self._on_first_read and self.files[0] is target:
            self._on_first_read(target)


class Observers:
    """By thread, and not by context: a data set's own pool of threads does not inherit one."""

    def __init__(self) -> None:
        self.by_thread: dict[int, Observation] = {}

    def note(self, target: Target) -> bool:
        """Whether this thread is itself inside a sample."""
        if own := self.by_thread.get(threading.get_ident()):
            own.own_files.append(target)
            own.add(target)
        else:
            for observation in list(self.by_thread.values()):
                observation.add(target)
        return own is not None
