"""Which mount a path is on, found without touching any mount that could hang."""

import contextlib
import io
import os
import re
import select
import sys
import threading
import time
from dataclasses import dataclass, field
from typing import NamedTuple

import psutil

from .system import scandir

_NETWORK = re.compile(
    r"nfs.*|cifs|smb.*|ceph|lustre|gpfs|beegfs|wekafs|panfs|pvfs2|orangefs|glusterfs|afs|afpfs|webdav|davfs|dvs|9p"
    r"|virtiofs|vboxsf|drvfs|prl_fs|autofs|fuse|fuse\..*|.+fuse.*"
)
# FUSE file systems that hold a local disk or a container's root. fuseblk is NTFS or exFAT.
_LOCAL_FUSE = ("fuse.fuse-overlayfs", "fuse.lxcfs", "fuse.snapfuse", "fuse.portal")
_MOST_LINKS = 40


@dataclass(frozen=True)
class Mount:
    point: str
    kind: str
    source: str
    root: str = "/"  # the folder of `source` that a bind mount shows
    options: str = field(default="", compare=False)
    device: int = field(default=0, compare=False)  # its files' st_dev, where the table says

    @property
    def remote(self) -> bool:
        return _NETWORK.fullmatch(self.kind) is not None and self.kind not in _LOCAL_FUSE

    @property
    def fuse(self) -> bool:
        return "fuse" in self.kind

    @property
    def made_up(self) -> bool:
        """Whether its files are the kernel's own, whose sizes and times say nothing of their content."""
        return self.kind in ("proc", "sysfs", "devtmpfs", "cgroup", "cgroup2")

    @property
    def in_memory(self) -> bool:
        return self.kind in ("tmpfs", "ramfs", "devtmpfs")


class Resolved(NamedTuple):
    path: str
    mount: Mount
    links: tuple[tuple[str, str], ...]  # the symlinks that were followed, and their targets


def _read_table(mountinfo: io.FileIO | None) -> list[Mount]:
    if mountinfo:  # psutil leaves out a bind mount's root, without which two containers' /data would look alike
        mountinfo.seek(0)
        return [_parse_mountinfo(line) for line in mountinfo.readall().splitlines()]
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
    return Mount(os.fsdecode(fields[4]), kind, source, os.fsdecode(fields[3]), options, device)


class MountTable:
    def __init__(self, used: dict[str, Mount] | None = None) -> None:
        #: Remote mounts that were read from. One that leaves the table has dropped: its files are not just missing.
        self.used = dict(used or {})
        self._lock = threading.RLock()  # under `install`, psutil's own calls come back here
        self._mounts: dict[str, Mount] = {}
        self._read_at = -1e9
        self._changes = None
        self._watched: io.FileIO | None = None
        if sys.platform == "linux":
            # Kept open, so that reading the table cannot fail for want of a descriptor.
            with contextlib.suppress(FileNotFoundError, PermissionError):
                self._watched = io.FileIO("/proc/self/mountinfo")
                self._changes = select.poll()
                self._changes.register(self._watched, select.POLLPRI)

    def __del__(self) -> None:
        if self._watched:
            self._watched.close()

    def current(self) -> dict[str, Mount]:
        """The mounts, by their case-normalised mount point."""
        with self._lock:
            now = time.monotonic()
            if (self._changes and self._changes.poll(0)) or now - self._read_at > (30 if self._changes else 1):
                self._read_at = now
                self._mounts = {os.path.normcase(mount.point): mount for mount in _read_table(self._watched)}
            return self._mounts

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
    except (OSError, ValueError):
        return None
    return target.replace("\\\\?\\UNC\\", "\\\\").removeprefix("\\\\?\\") if sys.platform == "win32" else target


def _split(path: str) -> tuple[str, list[str]]:
    """A path's root, and its names from last to first."""
    drive, rest = os.path.splitdrive(path)
    return drive + os.sep, [name for name in reversed(rest.split(os.sep)) if name not in ("", ".")]
