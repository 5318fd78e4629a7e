"""The memory that all of a process's open files share. It takes no lock, so a finaliser may close a file."""

import weakref
from typing import NamedTuple, Protocol

LIMIT = 128 << 20
#: Less is not counted.
LEAST = 64 << 10
#: Whole files cannot give their memory back, so they may not take it all.
_FOR_WHOLE_FILES = LIMIT * 3 // 4
_READING_AHEAD = 2 << 20


class Holder(Protocol):
    def give_back(self) -> bool:
        """Let go of what it holds, if it can."""


class _Share(NamedTuple):
    holder: weakref.ref[Holder]
    size: int


class Allowance:
    def __init__(self) -> None:
        self._shares: dict[int, _Share] = {}  # by the holder's id, the longest unused first

    def has_room_for_whole(self, size: int) -> bool:
        return size <= LEAST or self._total() + size <= _FOR_WHOLE_FILES

    def read_ahead_for(self, holder: Holder) -> int:
        """An even share."""
        shares = self._shares.copy().items()
        others = sum(share.size >= _READING_AHEAD for key, share in shares if key != id(holder))
        return LIMIT // 2 // (others + 1)

    def note(self, holder: Holder, size: int) -> None:
        """It holds this much now. If that is too much in all, those that have waited longest give theirs back."""
        before = self._shares.pop(id(holder), None)
        if size <= LEAST:
            return
        self._shares[id(holder)] = _Share(weakref.ref(holder), size)
        if before and size <= before.size:
            return
        excess = self._total() - LIMIT
        for key, share in self._shares.copy().items() if excess > 0 else ():
            other = share.holder()
            if excess > 0 and other is not holder and (other is None or other.give_back()):
                self._shares.pop(key, None)
                excess -= share.size

    def _total(self) -> int:
        return sum(share.size for share in self._shares.copy().values() if share.holder())
