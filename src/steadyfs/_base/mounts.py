"""Which mount a path is on, found without touching any mount that could hang."""

import contextlib
import ctypes
import functools
import os
import re
import struct
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import psutil

from .descriptor import Descriptor
from .system import pread, real_open, scandir, stat
from .threads import new_lock

_NETWORK = re.compile(
    r"nfs.*|cifs|smb.*|ceph|lustre|gpfs|beegfs|wekafs|panfs|pvfs2|orangefs|glusterfs|afs|afpfs|webdav|davfs|dvs|9p"
    r"|auristorfs|gfs2|ocfs2|cvfs|acfs|cxfs|coda|fhgfs"
    r"|virtiofs|vboxsf|vmhgfs|drvfs|prl_fs|fakeowner|autofs|fuse|fuse\..*|.+fuse.*"
)
# FUSE file systems that hold a local disk or a container's root. fuseblk is NTFS or exFAT.
_LOCAL_FUSE = ("fuse.fuse-overlayfs", "fuse.lxcfs", "fuse.snapfuse", "fuse.portal")
_DECRYPTING = re.compile("gocryptfs|encfs|cryfs|securefs|ecryptfs|cryptomator|kbfs", re.IGNORECASE)
_MOST_LINKS = 40
_CHUNK = 1 << 16
_POLLPRI = 2


@dataclass(slots=True)
class Mount:
    point: str
    kind: str
    source: str
    root: str = "/"  # the folder of `source` that a bind mount shows
    options: str = field(default="", compare=False)
    device: int = field(default=0, compare=False)  # its files' st_dev, where the table says
    #: For an anonymous mount, what tells this mounting from any other at its place; empty if the system will not say.
    mounting: str = field(default="", compare=False)

    remote: bool = field(init=False, compare=False, repr=False)
    fuse: bool = field(init=False, compare=False, repr=False)
    writable: bool = field(init=False, compare=False, repr=False)
    anonymous: bool = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        self.remote = _NETWORK.fullmatch(self.kind) is not None and self.kind not in _LOCAL_FUSE
        self.fuse = "fuse" in self.kind
        self.writable = "ro" not in self.options.split(",")
        self.anonymous = self._is_anonymous()

    @property
    def program(self) -> str:
        """A FUSE mount's daemon. Some name themselves in the type, and some in the source."""
        return self.kind.partition(".")[2] or self.source

    def _is_anonymous(self) -> bool:
        """Whether the table leaves open what is mounted, so that another mounting may show other files alike.

        A bare word is a program's name or a bucket's, of which any folder may be mounted. An image can be rebuilt.
        """
        if self.source.startswith("/dev/loop"):
            return True
        names_a_place = re.search("[:/]", self.source) and not self.source.startswith("/dev/")
        return self.fuse and self.remote and ("squashfuse" in self.kind or not names_a_place)

    @property
    def decrypts(self) -> bool:
        bare_source = self.source if self.fuse and "/" not in self.source else ""
        return _DECRYPTING.search(f"{self.kind} {bare_source.partition('@')[0]}") is not None

    @property
    def is_virtual(self) -> bool:
        """Whether its files are the kernel's own, whose sizes and times say nothing of their content."""
        return self.kind in ("proc", "sysfs", "devtmpfs", "cgroup", "cgroup2")

    @property
    def in_memory(self) -> bool:
        return self.kind in ("tmpfs", "ramfs", "devtmpfs")


class Resolved(NamedTuple):
    path: str
    mount: Mount
    links: tuple[tuple[str, str], ...]  # the symlinks that were followed, and their targets


def _read_table(mountinfo: Descriptor | None) -> list[Mount]:
    if mountinfo:  # psutil leaves out a bind mount's root, without which two containers' /data would look alike
        text = bytearray()
        while chunk := pread(mountinfo.fd, _CHUNK, len(text)):
            text += chunk
        return [_parse_mountinfo(line) for line in bytes(text).splitlines()]
    return [
        Mount(disk.mountpoint, "smb" if "remote" in disk.opts.split(",") else disk.fstype, disk.device, "/", disk.opts)
        for disk in psutil.disk_partitions(all=True)
    ]


def _parse_mountinfo(line: bytes) -> Mount:
    fields = [re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), f) for f in line.rstrip().split(b" ")]
    kind, source, options = map(os.fsdecode, fields[fields.index(b"-", 6) + 1 :][:3])
    device = 0
    if sys.platform == "linux":
        device = os.makedev(*map(int, fields[2].split(b":")))
    mount = Mount(os.fsdecode(fields[4]), kind, source, os.fsdecode(fields[3]), options, device)
    return replace(mount, mounting=_mounting(fields[2].decode(), mount.fuse)) if mount.anonymous else mount


def _mounting(device: str, fuse: bool) -> str:
    """Mount ids and device numbers are reused at once. Inode numbers in sysfs and disk sequence numbers are not."""
    with contextlib.suppress(OSError):
        number = stat(f"/sys/class/bdi/{device}").st_ino if fuse else _first_line(f"/sys/dev/block/{device}/diskseq")
        return f"{boot()} {number}"
    return ""


@functools.cache
def boot() -> str:
    """Differs each time that the machine starts."""
    with contextlib.suppress(OSError):
        return _first_line("/proc/sys/kernel/random/boot_id")
    return f"{psutil.boot_time() // 10}"


def _first_line(path: str) -> str:
    with real_open(path) as file:
        return file.readline().strip()


class _MountInfo(Descriptor):
    """The kernel's table. It is kept open, so that reading it cannot fail for want of a descriptor."""

    __slots__ = ("has_changed",)

    def __init__(self) -> None:
        super().__init__("/proc/self/mountinfo", os.O_RDONLY)
        request = ctypes.create_string_buffer(struct.pack("ihh", self.number, _POLLPRI, 0))
        #: Since the last time that it was called.
        self.has_changed: Callable[[], int] = functools.partial(ctypes.PyDLL(None).poll, request, 1, 0)


def _open_mountinfo() -> _MountInfo | None:
    with contextlib.suppress(FileNotFoundError, PermissionError):
        if sys.platform == "linux":
            return _MountInfo()
    return None


class MountTable:
    def __init__(self, used: dict[str, Mount] | None = None) -> None:
        #: Remote mounts that were read from. One that leaves the table has dropped: its files are not just missing.
        self.used = dict(used or {})
        self._lock = new_lock(self)
        self._mounts: dict[str, Mount] = {}
        self._by_device: dict[int, Mount] = {}
        self._read_at = -1e9
        self._appeared_at: dict[str, float] = {}
        self._mountinfo = _open_mountinfo()

    def current(self) -> dict[str, Mount]:
        """The mounts, by their case-normalised mount point. It is the same dict for as long as nothing changes."""
        with self._lock:
            now = time.monotonic()
            changed = self._mountinfo and self._mountinfo.has_changed()
            if changed or now - self._read_at > (30 if self._mountinfo else 1):
                if self._mountinfo and not self._mountinfo.is_open():  # the program has closed it
                    self._mountinfo = _open_mountinfo()
                self._read_at = now  # first: under `install`, psutil's own calls come back here
                before = self._mounts
                self._mounts = {os.path.normcase(mount.point): mount for mount in _read_table(self._mountinfo)}
                self._appeared_at = {
                    point: self._appeared_at.get(point, -1e9) if not before or before.get(point) == mount else now
                    for point, mount in self._mounts.items()
                }
                self._by_device = {mount.device: mount for mount in self._mounts.values() if mount.device}
            return self._mounts

    def by_device(self) -> dict[int, Mount]:
        """By their files' st_dev, where the table gives it."""
        self.current()
        return self._by_device

    def has_appeared(self, point: str, within: float) -> bool:
        """Whether the mount that is there now was first seen within the last so many seconds."""
        self.current()
        return self._appeared_at.get(os.path.normcase(point), -1e9) >= time.monotonic() - within

    def has_dropped(self, mount: Mount) -> bool:
        if not mount.remote or mount.point.startswith("\\\\"):
            return False
        there = self.current().get(os.path.normcase(mount.point))
        if there and there.kind == "autofs":  # all that is left if the automounter cannot mount
            return "indirect" not in there.options.split(",")
        return mount.kind != "autofs" and (there is None or not there.remote)

    def resolve(self, path: str) -> Resolved:
        """Follow an absolute path's symlinks as long as they are on local disks."""
        mounts = self.current()
        links: list[tuple[str, str]] = []
        done, todo = _split(path)
        trail = [self._root(done, mounts)]  # the mount of each folder down to `done`
        while todo:
            name = todo.pop()
            if name == ".." and (not trail[-1].remote or done == trail[-1].point):
                done, trail = os.path.dirname(done), trail[:-1] or trail
                continue
            step = os.path.join(done, name)
            mount = self._at(step, mounts) or trail[-1]
            # Links in /proc only look like paths.
            target = None if mount.remote or mount.kind == "proc" or len(links) >= _MOST_LINKS else link_target(step)
            if target is None:
                done = step
                trail.append(mount)
            else:
                links.append((step, target))
                done, names = _split(os.path.join(done, target))
                trail = [self._root(done, mounts)]
                todo += names
        return Resolved(done, trail[-1], tuple(links))

    def _root(self, root: str, mounts: dict[str, Mount]) -> Mount:
        drive = root[-3:] if root.endswith(":\\") else root  # Windows also spells C:\ as \\?\C:\
        return self._at(drive, mounts) or Mount(root, "smb" if drive.startswith("\\\\") else "unknown", root)

    def _at(self, path: str, mounts: dict[str, Mount]) -> Mount | None:
        point = os.path.normcase(path)
        if point not in self.used:
            return mounts.get(point)
        if point in mounts:  # an automount that has expired comes back when it is touched
            return self.used[point] if mounts[point].kind == "autofs" else mounts[point]
        # A local folder with files in it has a new use.
        parent = self.resolve(os.path.dirname(path)).mount if os.path.dirname(path) != path else None
        with contextlib.suppress(OSError):
            if parent and not parent.remote:
                with scandir(path) as entries:
                    if any(entries):
                        return None
        return self.used[point]


def link_target(path: str) -> str | None:
    try:
        target = os.readlink(path)
    except OSError, ValueError:
        return None
    return target.replace("\\\\?\\UNC\\", "\\\\").removeprefix("\\\\?\\") if sys.platform == "win32" else target


def _split(path: str) -> tuple[str, list[str]]:
    """A path's root, and its names from last to first."""
    drive, rest = os.path.splitdrive(path)
    return drive + os.sep, [name for name in reversed(rest.split(os.sep)) if name not in ("", ".")]
