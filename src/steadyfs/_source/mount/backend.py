"""The backend for a mounted file system, on raw system calls: a fetch is open, stat, read and close."""

import contextlib
import errno
import os
import stat as modes
import sys
import time
from dataclasses import replace
from typing import Any

from xxhash import xxh3_64_intdigest

from ..._base.mounts import Mount, MountTable
from ..._base.system import lstat, stat
from .. import faults
from ..attempt import Attempt
from ..backend import Backend, Checked, Fetched, Listing, ServerClock, Span, Version
from . import attributes, descriptors, folders, open_files, reads
from .attributes import Attributes

# These have been seen to report a file that exists as missing, even when it is only asked about.
_LOSES_NAMES = ("fuse.s3fs", "fuse.drive", "fuse.google-drive-ocamlfuse", "cifs", "smb")
_NO_FOLLOW = getattr(os, "O_NOFOLLOW", 0)
_SECOND = 10**9


class MountBackend(Backend):
    has_inodes = True

    def __init__(self, mount: Mount, table: MountTable, clock: ServerClock) -> None:
        self._mount = mount
        self._table = table
        self._clock = clock
        self._is_nfs = mount.kind.startswith("nfs")
        self._can_ask_server = mount.remote and attributes.can_ask_server()
        #: Whether each use of a path gets attributes that are as fresh as the server's.
        self._has_fresh_names = not mount.remote
        self.check_opens = (mount.remote and not self._can_ask_server) or sys.platform == "win32"
        self.loses_names = mount.kind.startswith(_LOSES_NAMES)
        self.loses_files = self.loses_names
        self.open_files = open_files.OpenFiles(self)

    def mounting(self) -> int:
        return self._table.current().get(self._mount.point, self._mount).device % 2**32

    def check(self, attempt: Attempt, sample: Span | None) -> Checked:
        if not self.check_opens:
            version = self.version(self._by_name(attempt), attempt)
            if not (sample and version.weak):
                return Checked(version)
        fd = self.open(attempt)
        try:
            found = self._current(fd)
            self._note_hard_links(found, attempt)
            self._anchor(attempt, fd)
            version = self.version(found, attempt)
            if not (sample and version.weak and modes.S_ISREG(found.mode)):
                return Checked(version)
            start, end = sample.within(found.size)
            return Checked(version, reads.read(fd, start, end, version, attempt))
        finally:
            descriptors.release(fd)

    def _by_name(self, attempt: Attempt) -> Attributes:
        self._unstick(attempt)
        follow = not self.begin_watch(attempt)
        found = self._look_up(attempt, follow)
        if attempt.watch and modes.S_ISLNK(found.mode):
            attempt.watch.follow_symlink(attempt.path)
            found = self._look_up(attempt, follow=True)
        if self._note_hard_links(found, attempt):
            found = self._current(attempt.path)  # as it is since the watch began
        self._after_lookup(attempt.path, found)
        return found

    def _look_up(self, attempt: Attempt, follow: bool) -> Attributes:
        handle = attempt.handle
        if handle and handle.wants_anchor and self._can_ask_server:
            handle.anchor = anchor = open_files.anchor_at(attempt.path, 0 if follow else _NO_FOLLOW)
            found = attributes.from_kernel(anchor.number) if self._has_fresh_names else None
            return found if found and self._is_own(found) else self._current(anchor.fd)
        found = attributes.of_file(attempt.path, follow) if self._has_fresh_names else None
        if found is None or (self._mount.remote and not self._is_own(found)):
            found = self._current(attempt.path, follow)
        return found

    def _anchor(self, attempt: Attempt, fd: int) -> None:
        if attempt.handle and attempt.handle.wants_anchor:
            attempt.handle.anchor = open_files.anchor_of(fd)

    def begin_watch(self, attempt: Attempt) -> bool:
        """Whether the attempt has a watch that must be told if the path is a symlink."""
        if attempt.watch is None:
            return False
        attempt.watch.begin(attempt.path, self._mount.point)
        return attempt.watch.is_active

    def _note_hard_links(self, found: Attributes, attempt: Attempt) -> bool:
        """Whether the attempt's watch had to be told that the file has other names."""
        if not (attempt.watch and found.nlink > 1 and modes.S_ISREG(found.mode) and attempt.watch.is_active):
            return False
        if self._mount_of(found).fuse:  # to the kernel, each name may be a file of its own
            attempt.watch.give_up()
        else:
            attempt.watch.add_file(attempt.path)
        return True

    def fetch(self, attempt: Attempt, span: Span | None) -> Fetched:
        if span is not None:
            assert attempt.handle and attempt.handle.version
            data, found = self.open_files.read_range(attempt, attempt.handle, span)
            return Fetched(attempt.handle.version, data, self._is_secret(found, attempt))
        began = time.monotonic()
        fd = self.open(attempt)
        is_kept = False
        try:
            found = self.just_opened(fd, attempt)
            if found.size <= attempt.whole_limit:
                fetched = self._fetch_whole(fd, found, attempt, began)
                self._anchor(attempt, fd)
                return fetched
            if not self._was_just_asked:
                found = self._current(fd)
            elif self._is_nfs:  # this sends what this machine has written, which would move the times later
                found = attributes.of_file(fd)
            fetched = Fetched(self._version_after_tick(found, attempt), None, self._is_secret(found, attempt))
            if attempt.handle:
                attempt.handle.seen = found
                is_kept = True
                attempt.handle.keep(descriptors.Held(fd))
            return fetched
        finally:
            if not is_kept:
                descriptors.release(fd)

    def _fetch_whole(self, fd: int, found: Attributes, attempt: Attempt, began: float) -> Fetched:
        attempt.begin_transfer(found.size)
        is_secret = self._is_secret(found, attempt)
        # Not on every try: it takes a while, in which a file that is replaced again and again would change once more.
        if attempt.history.failures % 3 == 2 and faults.is_change(attempt.last_error):
            found = self._current(fd)
            if (beginning := self._beginning_of_growing_file(fd, found, attempt)) is not None:
                return Fetched(replace(self.version(found, attempt), trusted=False), beginning, is_secret)
        version = self._version_after_tick(found, attempt)
        data = self.read(fd, 0, found.size, found, version, attempt)
        if not self._is_snapshot(found, attempt, began) and self.version(self._current(fd), attempt).tag != version.tag:
            raise faults.changed()
        return Fetched(version, data, is_secret)

    def _beginning_of_growing_file(self, fd: int, found: Attributes, attempt: Attempt) -> bytes | None:
        """For a file that will not hold still: what it held, if that reads the same twice and it has only grown."""
        unknown = Version(0, found.size, trusted=False)
        data = reads.read(fd, 0, found.size, unknown, attempt)
        time.sleep(ServerClock.FINE_TICK)
        now = self._current(fd)
        has_grown = now.inode == found.inode and now.size > found.size
        return data if has_grown and reads.read(fd, 0, found.size, unknown, attempt) == data else None

    def _is_secret(self, found: Attributes, attempt: Attempt) -> bool:
        return not self._is_own(found) and attempt.policy.use_cache is None and self._mount_of(found).decrypts

    @property
    def _was_just_asked(self) -> bool:
        """Whether opening a file gives the kernel the server's attributes."""
        return self._can_ask_server and (self._has_fresh_names or self._is_nfs)

    def just_opened(self, fd: int, attempt: Attempt) -> Attributes:
        """The attributes of a file that has just been opened."""
        found = attributes.from_kernel(fd) if self._was_just_asked else attributes.of_file(fd)
        if (attempt.last_error and not self._has_fresh_names) or may_be_clipped(found):
            found = self._current(fd)
        if modes.S_ISDIR(found.mode):
            raise faults.failure(errno.EISDIR)
        if not modes.S_ISREG(found.mode):
            raise faults.NotAFileError(fd, attempt.display)
        self._after_lookup(attempt.path, found)
        attempt.progress()
        self._note_hard_links(found, attempt)
        return found

    # What FUSE does differently

    def _after_lookup(self, path: str, found: Attributes) -> None:
        pass

    def read(self, fd: int, start: int, end: int, found: Attributes, version: Version, attempt: Attempt) -> bytes:
        return reads.read(fd, start, end, version, attempt)

    def _is_snapshot(self, found: Attributes, attempt: Attempt, began: float) -> bool:
        """Whether what was just read is known to be of one version, without asking for that again."""
        return False

    def _stat(self, path: str, follow: bool) -> os.stat_result:
        return stat(path) if follow else lstat(path)

    def info(self, attempt: Attempt, follow: bool) -> dict[str, Any]:
        self._unstick(attempt)
        is_root = attempt.path == self._mount.point
        if is_root and self._table.has_dropped(self._mount):
            with contextlib.suppress(OSError):
                stat(os.path.join(attempt.path, ""))  # only with a final slash does it bring an automount back
        found = self._watched_stat(attempt, follow) if attempt.watch else self._stat(attempt.path, follow)
        if is_root:
            self._require_mount()
        return describe(found)

    def _watched_stat(self, attempt: Attempt, follow: bool) -> os.stat_result:
        assert attempt.watch
        path = attempt.path
        if not self.begin_watch(attempt):
            return self._stat(path, follow)
        found = self._stat(path, follow=False)
        if follow and modes.S_ISLNK(found.st_mode):
            attempt.watch.follow_symlink(path)
            found = self._stat(path, follow=True)
        if modes.S_ISDIR(found.st_mode):  # whose times move with what is in it
            attempt.watch.add_folder(path)
            return self._stat(path, follow)
        if found.st_nlink > 1:  # it may be written under another name
            attempt.watch.give_up()
        return found

    def listing(self, attempt: Attempt) -> Listing:
        self._unstick(attempt)
        if attempt.watch and self.begin_watch(attempt):
            attempt.watch.add_folder(attempt.path)
        items = folders.listing(attempt)
        self._require_mount()  # or this was the empty folder underneath it
        return items

    def probe(self, attempt: Attempt) -> None:
        # A name that was never looked up is in no cache. The mount's root is there even if the file's folder is not.
        root = self._mount.point if self._mount.remote else os.path.dirname(attempt.path)
        lstat(os.path.join(root, f".steadyfs-probe-{os.urandom(6).hex()}"))

    def translate(self, error: Exception, attempt: Attempt) -> Exception:
        # When it cannot mount, automount says ENOENT and systemd ENODEV.
        if getattr(error, "errno", 0) not in (errno.ENOENT, errno.ENODEV):
            return error
        return _dropped() if self._table.has_dropped(self._mount) or self._was_mounted_meanwhile(attempt) else error

    def _was_mounted_meanwhile(self, attempt: Attempt) -> bool:
        """Then "not found" may be from before that."""
        return self._table.has_appeared(self._mount.point, within=attempt.silent_for)

    def _is_own(self, found: Attributes) -> bool:
        """False where a symlink on this mount leads to another, of whose ways we know nothing."""
        if found.device == self._mount.device:
            return True
        return found.device == self._table.current().get(self._mount.point, self._mount).device  # after a remount

    def _mount_of(self, found: Attributes) -> Mount:
        """As it is mounted now. A read may have waited through a remount, or followed a link into another mount."""
        if found.device == self._mount.device and not self._mount.anonymous:
            return self._mount
        return self._table.by_device().get(found.device, self._mount)

    def _require_mount(self) -> None:
        if self._table.has_dropped(self._mount):
            raise _dropped()

    def open(self, attempt: Attempt) -> int:
        self._unstick(attempt)
        is_watched = self.begin_watch(attempt)
        try:
            fd = descriptors.acquire(attempt.path, _NO_FOLLOW if is_watched else 0)
        except OSError as error:
            if not (attempt.watch and is_watched and error.errno == errno.ELOOP):
                raise
            attempt.watch.follow_symlink(attempt.path)
            fd = descriptors.acquire(attempt.path)
        if sys.platform == "linux" and attempt.bypass_cache:
            with contextlib.suppress(OSError):
                os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
        return fd

    def _unstick(self, attempt: Attempt) -> None:
        """Opening the folder makes NFS look the name up again. Plain retries can stay stale for 30 s."""
        if attempt.last_error and attempt.last_error.errno == errno.ESTALE:
            with contextlib.suppress(OSError):
                descriptors.release(descriptors.acquire(os.path.dirname(attempt.path)))

    def ask_server(self, file: str | int, follow: bool = True) -> Attributes:
        return attributes.from_server(file, follow) if self._can_ask_server else attributes.of_file(file, follow)

    def _current(self, file: str | int, follow: bool = True) -> Attributes:
        """Of the file that has its name now."""
        found = self.ask_server(file, follow)
        if self._is_nfs and not found.nlink:  # the name has moved on to another file, or to none
            raise faults.failure(errno.ESTALE)
        return found

    def version(self, found: Attributes, attempt: Attempt) -> Version:
        mount = self._mount_of(found)
        # With `source`, a copy outlives the mounting, and with it the inode numbers that a daemon made up.
        is_named = mount.anonymous and attempt.policy.source
        inode = found.inode if self.has_inodes and not is_named else 0
        described = b"%d %d %d %d" % (inode, found.size, found.ctime_ns, found.mtime_ns)
        if mount.anonymous and not is_named:
            described += mount.mounting.encode()
        has_one_coarse_time = not found.mtime_ns % _SECOND and found.ctime_ns in (0, found.mtime_ns)
        is_weak = has_one_coarse_time and mount.fuse
        tag = xxh3_64_intdigest(described) or 1
        return Version(tag, found.size, True, is_weak, found.inode, found.mtime_ns / 1e9, found.mode)

    def _version_after_tick(self, found: Attributes, attempt: Attempt) -> Version:
        """A change within one tick of the last would move no time, so a short tick is waited out."""
        changed_ns = changed_at(found)
        is_fine = changed_ns % _SECOND != 0
        tick = ServerClock.FINE_TICK if is_fine else ServerClock.COARSE_TICK
        is_tick_over = self._clock.is_tick_over(changed_ns / _SECOND, tick)
        if is_fine and not is_tick_over:
            time.sleep(tick)  # what is read after this holds every change of that tick
        version = self.version(found, attempt)
        version.trusted = changed_ns > 0 and (is_tick_over or is_fine)
        return version


def changed_at(found: Attributes) -> int:
    """In nanoseconds."""
    return max(found.ctime_ns, found.mtime_ns) if sys.platform == "win32" else found.ctime_ns or found.mtime_ns


def describe(found: os.stat_result) -> dict[str, Any]:
    kinds = {modes.S_IFREG: "file", modes.S_IFDIR: "directory", modes.S_IFLNK: "link"}
    kind = kinds.get(modes.S_IFMT(found.st_mode), "other")
    return {"type": kind, "size": found.st_size, "mtime": found.st_mtime, "mode": found.st_mode, "stat": found}


def _dropped() -> OSError:
    return faults.failure(errno.ENOTCONN, "The file system is no longer mounted")


def may_be_clipped(found: Attributes) -> bool:
    """After a short or failed FUSE read, by any process, the kernel takes its end for the file's size."""
    return modes.S_ISREG(found.mode) and (found.size % 4096 == 0 or found.blocks * 512 - found.size >= 8192)
