"""The backend for a mounted file system, on raw system calls: a fetch is open, stat, read and close."""

import contextlib
import errno
import os
import stat as modes
import sys
import time
from typing import Any

from xxhash import xxh3_64_intdigest

from .._base.mounts import Mount, MountTable
from .._base.system import lstat, stat
from . import attributes, descriptors, faults, folders, reads
from .attributes import Attributes
from .backend import WHOLE_LIMIT, Backend, Checked, Fetched, Listing, ServerClock, Span, Version
from .call import Call

# These answer getattr from a cache of their own, which only an open refreshes.
_CHECKED_BY_OPENING = ("fuse.s3fs", "fuse.sshfs")
# These make inode numbers up, anew for each mount or lookup.
_NO_INODES = ("s3fs", "sshfs", "gcsfuse", "rclone", "goofys", "geesefs", "blobfuse", "blobfuse2", "mountpoint-s3")
# These have been seen to report a file that exists as missing, even when it is only asked about.
_LOSES_NAMES = ("fuse.s3fs", "fuse.drive", "fuse.google-drive-ocamlfuse", "cifs", "smb")

_NO_FOLLOW = getattr(os, "O_NOFOLLOW", 0)
_PROMPT = 0.1  # seconds for a whole fetch


class Mounted(Backend):
    def __init__(self, mount: Mount, table: MountTable, clock: ServerClock) -> None:
        self._mount = mount
        self._table = table
        self._clock = clock
        self._nfs = mount.kind.startswith("nfs")
        self._inodes = not (mount.fuse and mount.program in _NO_INODES)
        self._ask = mount.remote and attributes.can_ask_server()
        self._direct = reads.Direct(mount)
        stat_lags = mount.remote and (not self._ask or mount.kind in _CHECKED_BY_OPENING)
        self.check_opens = stat_lags or sys.platform == "win32"
        # s3fs-fuse moves no time until it uploads, and sshfs has no time that `cp -p` does not keep.
        self.hides_writes = mount.writable and not self._inodes
        self.loses_names = mount.kind.startswith(_LOSES_NAMES)
        self.loses_files = self.loses_names or (mount.fuse and mount.remote)
        #: Whether each use of a path asks the server for its attributes. None until a FUSE mount has shown it.
        self._fresh_names = None if mount.fuse and self._ask and not self.check_opens else not mount.remote

    def mounting(self) -> int:
        return self._table.current().get(self._mount.point, self._mount).device % 2**32

    def check(self, call: Call[Any], sample: Span | None) -> Checked:
        if not self.check_opens:
            version = self._version(self._by_name(call), call)
            if not (sample and version.weak):
                return Checked(version)
        fd = self._open(call)
        try:
            found = self._current(fd)
            self._note_hard_links(found, call)
            version = self._version(found, call)
            if not (sample and version.weak and modes.S_ISREG(found.mode)):
                return Checked(version)
            start, end = (min(offset, found.size) for offset in sample)
            return Checked(version, reads.read(fd, start, end, version, call))
        finally:
            descriptors.release(fd)

    def _by_name(self, call: Call[Any]) -> Attributes:
        self._unstick(call)
        follow = not self._begin_watch(call)
        found = attributes.of_file(call.path, follow) if self._fresh_names else None
        if found is None or (self._mount.remote and not self._is_own(found)):
            found = self._current(call.path, follow)
        if call.watch and modes.S_ISLNK(found.mode):
            call.watch.follow_symlink(call.path)
            found = self._current(call.path)
        if self._note_hard_links(found, call):
            found = self._current(call.path)  # as it is since the watch began
        if self._fresh_names is None and self._is_own(found):
            self._learn(call.path)
        return found

    def _begin_watch(self, call: Call[Any]) -> bool:
        """Whether the call has a watch that must be told if the path is a symlink."""
        if call.watch is None:
            return False
        call.watch.begin(call.path, self._mount.point)
        return call.watch.is_active

    def _note_hard_links(self, found: Attributes, call: Call[Any]) -> bool:
        """Whether the call's watch had to be told that the file has other names."""
        if not (call.watch and found.nlink > 1 and modes.S_ISREG(found.mode) and call.watch.is_active):
            return False
        if self._mount_of(found).fuse:  # to the kernel, each name may be a file of its own
            call.watch.give_up()
        else:
            call.watch.add_file(call.path)
        return True

    def fetch(self, call: Call[Any], span: Span | None) -> Fetched:
        began, fd = time.monotonic(), self._open(call)
        try:
            just_asked = self._ask and (self._fresh_names or self._nfs)
            found = attributes.from_kernel(fd) if just_asked else attributes.of_file(fd)
            if (call.failure and not self._fresh_names) or _may_be_clipped(found):
                found = self._current(fd)
            if not modes.S_ISREG(found.mode):
                raise (
                    faults.failure(errno.EISDIR) if modes.S_ISDIR(found.mode) else faults.NotAFileError(fd, call.shown)
                )
            if self._fresh_names is None and self._is_own(found):
                self._learn(call.path)
            call.stir()
            self._note_hard_links(found, call)
            version, at_rest = self._settle(found, call)
            secret = not self._is_own(found) and call.policy.use_cache is None and self._mount_of(found).decrypts
            if span is None and found.size > WHOLE_LIMIT:
                return Fetched(self._confirm(fd, version, call), None, secret)
            start, end = (0, found.size) if span is None else (min(span[0], found.size), min(span[1], found.size))
            call.make_room(end - start)
            # Without our cache, the kernel's is worth filling.
            direct = self._is_own(found) and call.policy.use_cache is not False
            if not direct or (data := self._direct.read(fd, start, end, version, call)) is None:
                data = reads.read(fd, start, end, version, call)
            elif self._direct.is_snapshot(found.size) and at_rest and self._is_fresh(call, began):
                return Fetched(version, data)
            return Fetched(self._confirm(fd, version, call), data, secret)
        finally:
            descriptors.release(fd)

    def info(self, call: Call[Any], follow: bool) -> dict[str, Any]:
        self._unstick(call)
        is_root = call.path == self._mount.point
        if is_root and self._table.has_dropped(self._mount):
            with contextlib.suppress(OSError):
                stat(os.path.join(call.path, ""))  # only with a final slash does it bring an automount back
        found = stat(call.path) if follow else lstat(call.path)
        if self._mount.fuse and self._ask and _may_be_clipped(attributes.of(found)):
            size = attributes.from_server(call.path).size
            found = stat(call.path)
            if found.st_size != size:
                raise faults.failure(errno.EAGAIN, "The file's size is changing")
        if is_root:
            self._require_mount()
        return describe(found)

    def listing(self, call: Call[Any]) -> Listing:
        self._unstick(call)
        items = folders.listing(call)
        self._require_mount()  # or this was the empty folder underneath it
        return items

    def probe(self, call: Call[Any]) -> None:
        # A name that was never looked up is in no cache. The mount's root is there even if the file's folder is not.
        root = self._mount.point if self._mount.remote else os.path.dirname(call.path)
        lstat(os.path.join(root, f".steadyfs-probe-{os.urandom(6).hex()}"))

    def translate(self, error: Exception, call: Call[Any]) -> Exception:
        # When it cannot mount, automount says ENOENT and systemd ENODEV.
        if getattr(error, "errno", 0) in (errno.ENOENT, errno.ENODEV) and self._table.has_dropped(self._mount):
            return _dropped()
        return error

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

    def _is_fresh(self, call: Call[Any], began: float) -> bool:
        """Whether the server described the file a moment ago, and will be asked again before the copy is used."""
        return bool(self._fresh_names) and not call.policy.revalidate and time.monotonic() - began < _PROMPT

    def _require_mount(self) -> None:
        if self._table.has_dropped(self._mount):
            raise _dropped()

    def _open(self, call: Call[Any]) -> int:
        self._unstick(call)
        is_watched = self._begin_watch(call)
        try:
            fd = descriptors.acquire(call.path, _NO_FOLLOW if is_watched else 0)
        except OSError as error:
            if not (call.watch and is_watched and error.errno == errno.ELOOP):
                raise
            call.watch.follow_symlink(call.path)
            fd = descriptors.acquire(call.path)
        if sys.platform == "linux" and call.distrust:
            with contextlib.suppress(OSError):
                os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
        return fd

    def _unstick(self, call: Call[Any]) -> None:
        """Opening the folder makes NFS look the name up again. Plain retries can stay stale for 30 s."""
        if call.failure and call.failure.errno == errno.ESTALE:
            with contextlib.suppress(OSError):
                descriptors.release(descriptors.acquire(os.path.dirname(call.path)))

    def _learn(self, path: str) -> None:
        """Just after a lookup, the name is cached unless the mount caches none. Its folder shows that we can tell."""
        began = time.monotonic()
        stat(path)
        fresh = not attributes.is_name_cached(path) and attributes.is_name_cached(os.path.dirname(path))
        if not fresh or time.monotonic() - began < 0.5:  # or a cached name may simply have expired
            self._fresh_names = fresh

    def _current(self, file: str | int, follow: bool = True) -> Attributes:
        found = attributes.from_server(file, follow) if self._ask else attributes.of_file(file, follow)
        if self._nfs and not found.nlink:  # the name has moved on to another file, or to none
            raise faults.failure(errno.ESTALE)
        return found

    def _version(self, found: Attributes, call: Call[Any], settled: bool = True) -> Version:
        mount = self._mount_of(found)
        # With `source`, a copy outlives the mounting, and with it the inode numbers that a daemon made up.
        is_named = mount.anonymous and call.policy.source
        inode = found.inode if self._inodes and not is_named else 0
        described = b"%d %d %d %d" % (inode, found.size, found.ctime_ns, found.mtime_ns)
        if mount.anonymous and not is_named:
            described += mount.mounting.encode()
        one_time = not found.mtime_ns % 10**9 and found.ctime_ns in (0, found.mtime_ns)
        weak = one_time and mount.fuse
        return tuple.__new__(Version, (xxh3_64_intdigest(described) or 1, found.size, settled, weak, found.inode))

    def _settle(self, found: Attributes, call: Call[Any]) -> tuple[Version, bool]:
        """The version, and whether the file is at rest. A change within one tick of the last would move no time."""
        stamp_ns = max(found.ctime_ns, found.mtime_ns) if sys.platform == "win32" else found.ctime_ns or found.mtime_ns
        stamp, fine = stamp_ns / 1e9, stamp_ns % 10**9 != 0
        settled = self._clock.is_settled(stamp, ServerClock.FINE_TICK if fine else ServerClock.COARSE_TICK)
        if fine and not settled:
            time.sleep(ServerClock.FINE_TICK)  # what is read after this holds every change of that tick
        version = self._version(found, call, stamp_ns > 0 and (settled or fine))
        return version, settled and time.time() - stamp > ServerClock.COARSE_TICK

    def _confirm(self, fd: int, version: Version, call: Call[Any]) -> Version:
        if self._version(self._current(fd), call).token != version.token:
            raise faults.changed()
        return version


def describe(found: os.stat_result) -> dict[str, Any]:
    kinds = {modes.S_IFREG: "file", modes.S_IFDIR: "directory", modes.S_IFLNK: "link"}
    kind = kinds.get(modes.S_IFMT(found.st_mode), "other")
    return {"type": kind, "size": found.st_size, "mtime": found.st_mtime, "mode": found.st_mode, "stat": found}


def _dropped() -> OSError:
    return faults.failure(errno.ENOTCONN, "The file system is no longer mounted")


def _may_be_clipped(found: Attributes) -> bool:
    """After a short or failed FUSE read, by any process, the kernel takes its end for the file's size."""
    return modes.S_ISREG(found.mode) and (found.size % 4096 == 0 or found.blocks * 512 - found.size >= 8192)
