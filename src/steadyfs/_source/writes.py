"""Telling, without a round trip, whether this machine has written a file since it was read ahead.

inotify reports what any process on this machine does through a mount, by whichever call. A file is watched through
its folder and those above it, since a rename of any of them puts another file at its path.
"""

import contextlib
import ctypes
import os
import struct
import sys
from collections import OrderedDict
from time import monotonic
from typing import NamedTuple

from .._base import system
from .._base.descriptor import Descriptor
from .._base.threads import new_lock

#: A watch's number, and a name in its folder, in lower case; an empty name for the watched thing itself.
Place = tuple[int, str]

_MODIFY, _ATTRIB, _CLOSE_WRITE, _MOVE, _CREATE, _DELETE, _DELETE_SELF, _MOVE_SELF = 2, 4, 8, 192, 256, 512, 1024, 2048
_CHANGES = _MODIFY | _ATTRIB | _CLOSE_WRITE | _MOVE | _CREATE | _DELETE | _DELETE_SELF | _MOVE_SELF
_OVERFLOW = 0x4000
_EVENT = struct.Struct("iI4xI")  # watch, mask, and the size of the name that follows
_MOST_WATCHES = 2048  # on folders, and as many on links; the user's other programs draw on the same allowance
_MOST_REMEMBERED = 1 << 16
_RENEW_AFTER = 2.0  # seconds, as another machine may have replaced the folder


class _Watched(NamedTuple):
    number: int
    places: tuple[Place, ...]  # an event at any of these may mean that the path now leads elsewhere
    since: int
    expires: float


class Writes:
    """The events so far, in order. `count` is the time by which they are told apart."""

    def __init__(self) -> None:
        self.count = 0
        self._lost = 0  # when events were last lost
        self._last: dict[Place, int] = {}
        self._lock = new_lock(self)
        self._inotify: Descriptor | None = None
        self._buffer = ctypes.create_string_buffer(1 << 14)
        self._folders: OrderedDict[str, _Watched] = OrderedDict()
        self._links: OrderedDict[str, _Watched] = OrderedDict()

    def catch_up(self) -> None:
        with self._lock:
            try:
                while self._inotify and (events := _read_events(self._inotify, self._buffer)):
                    self._note(events)
            except OSError:  # the program has closed it
                self._inotify = None
                self._lose_track()

    def has_event(self, place: Place, since: int) -> bool:
        return self._last.get(place, 0) > since

    def is_quiet(self, places: tuple[Place, ...], since: int) -> bool:
        return since == self.count or (not any(self.has_event(at, since) for at in places) and self._lost <= since)

    # These touch the mount, and raise OSError if there can be no watch.

    def places_of(self, path: str, top: str) -> tuple[Place, ...]:
        """Watch the folders from `top` down to the file."""
        folder, name = os.path.split(path)
        watched = self._watch(folder, top, self._folders)
        return (*watched.places, (watched.number, name.lower()))

    def places_behind(self, link: str, top: str) -> tuple[Place, ...]:
        """Also watch the file that the path leads to, which can be written under another name."""
        self._links.pop(link, None)
        return self._watch(link, top, self._links).places

    def _watch(self, path: str, top: str, known: OrderedDict[str, _Watched]) -> _Watched:
        watched = known.get(path)
        if watched and monotonic() < watched.expires and self.is_quiet(watched.places, watched.since):
            with contextlib.suppress(KeyError):
                known.move_to_end(path)
            return watched
        since, above = self.count, tuple[Place, ...]()
        if len(path) > len(top):
            with contextlib.suppress(PermissionError):  # a folder that may be entered but not read
                above = self.places_of(path, top)
        inotify = self._inotify or self._start()
        number = _add_watch(inotify, path)
        watched = _Watched(number, (*above, (number, "")), since, monotonic() + _RENEW_AFTER)
        with self._lock:
            known[path] = watched
            oldest = known.popitem(last=False)[1] if len(known) > _MOST_WATCHES else None
        if oldest:
            _remove_watch(inotify, oldest.number)  # itself an event, so nobody goes on relying on it
        return watched

    def _start(self) -> Descriptor:
        with self._lock:
            self._inotify = self._inotify or _new_inotify()
            return self._inotify

    def _note(self, events: bytes) -> None:
        at = 0
        while at < len(events):
            number, mask, size = _EVENT.unpack_from(events, at)
            at += _EVENT.size + size
            self._last[number, os.fsdecode(events[at - size : at].rstrip(b"\0")).lower()] = self.count + 1
            self.count += 1
            if mask & _OVERFLOW or len(self._last) > _MOST_REMEMBERED:
                self._lose_track()

    def _lose_track(self) -> None:
        self._lost = self.count + 1
        self._last = {}
        self.count += 1


class Watch:
    """On one file that is read ahead. The backend begins it just before it first asks about the file."""

    def __init__(self, writes: Writes) -> None:
        self._writes = writes
        self._since: int | None = None
        self._places: tuple[Place, ...] = ()
        #: Whether it has begun, and has not been told of a link.
        self.minds_links = False

    def begin(self, path: str, top: str) -> None:
        if self._since is None:
            self._since = self._writes.count
            with contextlib.suppress(OSError):
                self._places = self._writes.places_of(path, top)
                self.minds_links = True

    def follow_link(self, path: str, top: str) -> None:
        self.give_up()
        with contextlib.suppress(OSError):
            self._places = self._writes.places_behind(path, top)

    def give_up(self) -> None:
        self._places, self.minds_links = (), False

    def is_quiet(self) -> bool:
        """Whether the file is known not to have been written since the watch began."""
        self._writes.catch_up()
        return bool(self._places) and self._writes.is_quiet(self._places, self._since or 0)

    def saw_write(self) -> bool:
        """Of the file itself. Where it is not quiet for another reason, the file may well be unchanged."""
        return any(self._writes.has_event(place, self._since or 0) for place in self._places[-2:] if place[1])


if sys.platform == "linux":
    _libc = ctypes.CDLL(None, use_errno=True)

    def _checked(result: int) -> int:
        if result < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return result

    def _new_inotify() -> Descriptor:
        return Descriptor(_checked(_libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)))

    def _add_watch(inotify: Descriptor, path: str) -> int:
        return _checked(_libc.inotify_add_watch(inotify.fd, os.fsencode(path), _CHANGES))

    def _remove_watch(inotify: Descriptor, number: int) -> None:
        _libc.inotify_rm_watch(inotify.fd, number)

    def _read_events(inotify: Descriptor, buffer: ctypes.Array[ctypes.c_char]) -> bytes:
        size = system.libc_with_gil.read(inotify.fd, buffer, len(buffer))
        return buffer.raw[:size] if size > 0 else b""

else:

    def _new_inotify() -> Descriptor:
        raise OSError("Only Linux has inotify")

    def _add_watch(inotify: Descriptor, path: str) -> int:
        raise NotImplementedError

    def _remove_watch(inotify: Descriptor, number: int) -> None:
        raise NotImplementedError

    def _read_events(inotify: Descriptor, buffer: ctypes.Array[ctypes.c_char]) -> bytes:
        raise NotImplementedError
