"""A claim is the right to fetch a file, so that other readers wait for it. It only saves work."""

import os

from .._base.locks import LockFile
from .index import CLAIMS


class Claim:
    """It is taken if it is free. Leaving its block releases it, unless it has been handed over to the writer."""

    __slots__ = ("_file", "_held", "_is_handed_over", "_number", "is_contested")

    def __init__(self, file: LockFile | None, key: int) -> None:
        """With no file there is no cache, and nothing to wait for."""
        self._file = file
        self._number = CLAIMS + (key >> 80)
        self._is_handed_over = False
        self._held = [file] if file and file.try_lock(self._number) else []
        #: Another reader had it.
        self.is_contested = file is not None and not self._held

    def __enter__(self) -> Claim:
        return self

    def __exit__(self, *_: object) -> None:
        if not self._is_handed_over:
            self.release()

    def hand_over(self) -> None:
        self._is_handed_over = True

    def release(self) -> None:
        """Any thread may call it, any number of times."""
        try:
            file = self._held.pop()
        except IndexError:
            return
        file.unlock(self._number)

    def is_free(self) -> bool:
        if self._file is None:
            return True
        if not self._file.try_lock(self._number):
            return False
        self._file.unlock(self._number)
        return True

    def other_process(self) -> int | None:
        """The one that holds it: 0 if that cannot be told, and None if it is this one."""
        holder = self._file.holder(self._number) if self._file else 0
        return None if holder == os.getpid() else holder

    def is_holder_stopped(self) -> bool:
        return self._file is not None and self._file.is_holder_stopped(self._number)
