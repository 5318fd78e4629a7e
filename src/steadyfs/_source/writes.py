"""Telling, without a round trip, whether this machine has written a file since it was read ahead.

inotify reports what any process on this machine does through a mount, by whichever call. A file is watched through
its folder and those above it, since a rename of any of them puts another file at its path.
"""

import contextlib
import ctypes
import errno
import os
import struct
import sys
import time
from collections import OrderedDict
from collections.abc import Callable
from time import monotonic
from typing import NamedTuple

from .._base import system
from .._base.descriptor import Descriptor
from .._base.threads import new_lock

#: A watch's number, and a name in its folder, in lower case; an empty name for the watched thing itself.
Place = tuple[int, str]

_MODIFY, _ATTRIB, _CLOSE_WRITE, _MOVE, _CREATE, _DELETE, _DELETE_SELF, _MOVE_SELF = 2, 4, 8, 192, 256, 512, 1024, 2048
_CHANGES = _MODIFY | _ATTRIB | _CLOSE_WRITE | _MOVE | _CREATE | _DELETE | _DELETE_SELF | _MOVE_SELF
_ANY = "/"  # stands for every name in a folder
_OVERFLOW = 0x4000
_EVENT = struct.Struct("iI4xI")  # watch, mask, and the size of the name that follows
_MOST_WATCHES = 2048  # on folders, and as many on files; the user's other programs draw on the same allowance
_MOST_LINKS = 40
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
        #: Gets the place of each event, and None when some have been lost.
        self.on_event: Callable[[Place | None], None] = lambda place: None
        self._lost = 0  # when events were last lost
        self._last: dict[Place, int] = {}
        self._changed_at: dict[Place, float] = {}  # by the clock; leaves out changes of attributes
        self._is_needed_for_good = False
        self._lock = new_lock(self)
        self._inotify: Descriptor | None = None
        self._buffer = ctypes.create_string_buffer(1 << 14)
        self._folders: OrderedDict[str, _Watched] = OrderedDict()
        self._files: OrderedDict[str, _Watched] = OrderedDict()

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

    def last_change(self, path: str) -> float:
        """No earlier than this machine last wrote the file, or put another there. 0 if that was not seen."""
        self.keep_watching()
        self.catch_up()
        folder, name = os.path.split(path)
        if not self._changed_at or (watched := self._folders.get(folder)) is None:
            return 0
        return max(self._changed_at.get(place, 0) for place in (*watched.places, (watched.number, name.lower())))

    def doubt_all(self) -> None:
        """No watch that has begun is quiet any more."""
        self.count += 1
        self._lost = self.count

    def keep_watching(self) -> None:
        self._is_needed_for_good = True

    def close(self) -> None:
        """A user has few instances of inotify, often 128. The next watch makes a new one."""
        if self._is_needed_for_good:
            return
        with self._lock:
            inotify, self._inotify = self._inotify, None
            self._folders, self._files = OrderedDict(), OrderedDict()
            self._lose_track()
        del inotify  # outside the lock, as closing it takes milliseconds

    # These touch the mount, and raise OSError if there can be no watch.

    def places_of(self, path: str, top: str, links: int = 0) -> tuple[Place, ...]:
        """Watch the folders from `top` down to a name. `links` is how many symlinks have led here."""
        folder, name = os.path.split(path)
        watched = self._watch_folder(folder, top, links)
        return (*watched.places, (watched.number, name.lower()))

    def place_of_file(self, path: str) -> Place:
        """Watch a file itself, for writes under any of its names."""
        return self._add(path, (), self.count, self._files).number, ""

    def _watch_folder(self, path: str, top: str, links: int) -> _Watched:
        if self._inotify is None:
            self._start()  # fails at once where there is none to be had
        known = self._folders
        watched = known.get(path)
        if watched and monotonic() < watched.expires and self.is_quiet(watched.places, watched.since):
            with contextlib.suppress(KeyError):
                known.move_to_end(path)
            return watched
        since, above = self.count, tuple[Place, ...]()
        if path not in (top, os.path.dirname(path)):
            with contextlib.suppress(PermissionError):  # a folder that may be entered but not read
                above = self.places_of(path, top, links)
            if target := _behind(path, links):
                above += self._watch_folder(target, top, links + 1).places
        return self._add(path, above, since, known)

    def _add(self, path: str, above: tuple[Place, ...], since: int, known: OrderedDict[str, _Watched]) -> _Watched:
        inotify = self._inotify or self._start()
        number = _add_watch(inotify, path)
        watched = _Watched(number, (*above, (number, "")), since, monotonic() + _RENEW_AFTER)
        with self._lock:
            known[path] = watched
            known.move_to_end(path)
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
            name = os.fsdecode(events[at - size : at].rstrip(b"\0")).lower()
            self._last[number, name] = self._last[number, _ANY] = self.count + 1
            self.on_event((number, name))
            self.count += 1
            if name and mask & _CHANGES & ~_ATTRIB:
                self._changed_at[number, name] = time.time()
            if mask & _OVERFLOW or len(self._last) > _MOST_REMEMBERED:
                self._lose_track()

    def _lose_track(self) -> None:
        self._lost = self.count + 1
        self.on_event(None)
        self._last, self._changed_at = {}, {}
        self.count += 1


class Watch:
    """On one file that is read ahead. The backend begins it just before it first asks about the file."""

    def __init__(self, writes: Writes) -> None:
        self._writes = writes
        self._top = ""
        self._since = 0
        self._places: tuple[Place, ...] = ()
        self._own: tuple[Place, ...] = ()  # those that stand for the file, and not for a folder

    @property
    def is_active(self) -> bool:
        return bool(self._places)

    def begin(self, path: str, top: str) -> None:
        if not self._top:
            self._writes.catch_up()  # or earlier writes would count as later ones
            self._top, self._since = top, self._writes.count
            with contextlib.suppress(OSError):
                self._extend(self._writes.places_of(path, top))

    def follow_symlink(self, path: str) -> None:
        try:
            links = 0
            while target := _behind(path, links):
                path, links = target, links + 1
                self._extend(self._writes.places_of(path, self._top))
        except OSError:
            self.give_up()

    def add_file(self, path: str) -> None:
        try:
            self._extend((self._writes.place_of_file(path),))
        except OSError:
            self.give_up()

    def add_folder(self, path: str) -> None:
        """For all that is in it."""
        try:
            self._extend(self._writes.places_of(os.path.join(path, "any"), self._top)[:-1])
            self._extend(((self._places[-1][0], _ANY),))
        except OSError:
            self.give_up()

    def give_up(self) -> None:
        self._places = ()

    def is_quiet(self) -> bool:
        """Whether the file is known not to have been written since the watch began."""
        self._writes.catch_up()
        return self.is_active and self._writes.is_quiet(self._places, self._since)

    def saw_write(self) -> bool:
        """Of the file itself. Where it is not quiet for another reason, the file may well be unchanged."""
        return any(self._writes.has_event(place, self._since) for place in self._own if place[1])

    def _extend(self, places: tuple[Place, ...]) -> None:
        self._places += places
        self._own += places[-1:]


def _behind(path: str, links: int) -> str | None:
    """Where a symlink leads; None for anything else."""
    if links > _MOST_LINKS:
        raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
    try:
        return os.path.join(os.path.dirname(path), os.readlink(path)).rstrip("/") or "/"
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
    return None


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
