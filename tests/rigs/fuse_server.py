"""The server behind `FaultyMount`: a read-only mirror of a folder that speaks the raw /dev/fuse protocol.

Usage: fuse_server.py SOURCE MOUNTPOINT CONTROL_FILE SEED PARENT_PID NAME_OPTIONS

The message layouts are those of <linux/fuse.h>, protocol 7.31.
"""

from __future__ import annotations

import contextlib
import errno
import heapq
import itertools
import mmap
import os
import random
import select
import signal
import socket
import stat
import subprocess
import sys
from collections.abc import Generator
from dataclasses import dataclass
from struct import Struct
from time import monotonic

KNOBS = (
    "latency_us", "error_ppm", "error_errno", "stall_ppm", "stall_ms", "short_ppm", "hang", "handle_limit",
    "fail_from", "fail_count", "stall_trip", "zero_opens", "cache_names_s", "whole_seconds", "no_direct",
    "inode_shift",
)  # fmt: skip
TOTALS = ("trips", "lookups", "opens", "reads", "bytes_read", "listings", "faults", "refused", "peak_handles")
GAUGES = ("handles", "waiting")
SLOT = {name: index for index, name in enumerate(KNOBS + TOTALS + GAUGES)}

LOOKUP, FORGET, GETATTR, READLINK, OPEN, READ, STATFS, RELEASE = 1, 2, 3, 5, 14, 15, 17, 18
INIT, OPENDIR, READDIR, RELEASEDIR, INTERRUPT, BATCH_FORGET = 26, 27, 28, 29, 36, 42
ASYNC_READ, ASYNC_DIO, PARALLEL_DIROPS, MAX_PAGES = 1 << 0, 1 << 15, 1 << 18, 1 << 22
DIRECT_IO = 1
NOTIFY_PRUNE = 9

REQUEST = Struct("=4xIQQ8xI4x")  # opcode, unique, node, pid
REPLY = Struct("=IiQ")  # length, -errno, unique
INIT_IN = Struct("=8xII")  # max_readahead, flags
INIT_OUT = Struct("=IIIIHHIIH34x")
ENTRY_OUT = Struct("=Q8xQQ8x")  # node, name timeout, attribute timeout
ATTR_OUT = Struct("=Q8x")  # attribute timeout
ATTR = Struct("=3Q3q7I4xI4x")
OPEN_OUT = Struct("=QI4x")  # handle, flags
READ_IN = Struct("=QQI12xI")  # handle, offset, size, the file's flags
DIRENT = Struct("=QQII")  # inode, next offset, name length, type
STATFS_OUT = Struct("=40xII32x")  # block size, longest name
FORGET_ONE = Struct("=QQ")  # node, lookups
PRUNE_OUT = Struct("=I12x")  # count
U64 = Struct("=Q")

FILE_ATTR_S, FOLDER_S = 3, 60
UNKILLABLE = 2
HOLD_POLL_S, PARENT_POLL_S = 0.02, 0.1
MAX_READ = 1 << 20
KEPT_NODES, PRUNE_BATCH = 65536, 256

# A request in progress. It yields to make a round trip, whose failure is thrown in, and returns its reply.
Job = Generator[None, None, "bytes | memoryview"]


def map_slots(path: str | os.PathLike[str]) -> memoryview:
    with open(path, "r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), 0)).cast("q")


def mount(path: str, names: str) -> int:
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            subprocess.run(
                ["fusermount3", "-o", f"ro,{names}", "--", path],
                env={**os.environ, "_FUSE_COMMFD": str(theirs.fileno())},
                pass_fds=[theirs.fileno()],
                capture_output=True,
                text=True,
                check=True,
            )
        return socket.recv_fds(ours, 1, 1)[1][0]


def unmount(path: str | os.PathLike[str]) -> None:
    subprocess.run(["fusermount3", "-u", "-z", "--", path], check=True)


def is_dying(thread: int) -> bool:
    """Any fatal signal, and an exit by another thread, shows as a pending SIGKILL."""
    try:
        with open(f"/proc/{thread}/status", "rb", buffering=0) as file:
            status = file.read()
    except FileNotFoundError, ProcessLookupError:
        return True
    pending = int(status.partition(b"\nSigPnd:\t")[2].partition(b"\n")[0], 16)
    return b"\nState:\tZ" in status or bool(pending & 1 << signal.SIGKILL - 1)


def pack_listing(path: bytes) -> bytes:
    entries = [(name, os.lstat(path + b"/" + name).st_ino, stat.S_IFDIR) for name in (b".", b"..")]
    for item in os.scandir(path):
        kind = stat.S_IFLNK if item.is_symlink() else stat.S_IFDIR if item.is_dir() else stat.S_IFREG * item.is_file()
        entries.append((item.name, item.inode(), kind))
    listing = bytearray()
    for name, inode, kind in entries:
        padded = name + bytes(-len(name) % 8)
        listing += DIRENT.pack(inode, len(listing) + DIRENT.size + len(padded), len(name), kind >> 12) + padded
    return bytes(listing)


@dataclass(slots=True)
class Node:
    path: bytes
    inode: int
    lookups: int = 0


@dataclass(slots=True)
class Trip:
    unique: int
    thread: int
    job: Job
    doomed: bool
    stalled_until: float = 0


class Server:
    def __init__(self, source: bytes, device: int, slots: memoryview, seed: int) -> None:
        self.device = device
        self.slots = slots
        self.random = random.Random(seed).random
        self.nodes = {1: Node(source, 0, 1)}
        self.node_ids: dict[tuple[bytes, int], int] = {}
        self.new_node_ids = itertools.count(2)
        self.ends_at: dict[int, int] = {}
        self.zeros_from: dict[int, int] = {}
        self.listings: dict[int, bytes] = {}
        self.held: list[Trip] = []
        self.in_flight: list[tuple[float, int, Trip]] = []
        self.buffer = memoryview(bytearray(MAX_READ))
        self.remote = {
            LOOKUP: self.lookup,
            GETATTR: self.getattr,
            READLINK: self.readlink,
            OPEN: self.open,
            READ: self.read,
            OPENDIR: self.opendir,
            READDIR: self.readdir,
        }

    def serve(self, parent: int) -> None:
        """Return when the parent has gone or the folder has been unmounted."""
        next_hold_poll = next_parent_poll = 0.0
        while True:
            now = monotonic()
            if now >= next_parent_poll:
                # Not a pipe or a pidfd: forks keep a pipe open, and neither fires while a thread of the
                # dying parent is stuck in this very mount.
                if os.getppid() != parent or is_dying(parent):
                    return
                next_parent_poll = now + PARENT_POLL_S
            if self.held and now >= next_hold_poll:
                self.poll_held(now)
                next_hold_poll = now + HOLD_POLL_S
            while self.in_flight and self.in_flight[0][0] <= now:
                self.land(heapq.heappop(self.in_flight)[2])

            wake = min(next_parent_poll, next_hold_poll) if self.held else next_parent_poll
            if self.in_flight:
                wake = min(wake, self.in_flight[0][0])
            if select.select((self.device,), (), (), max(wake - monotonic(), 0))[0]:
                try:
                    message = os.read(self.device, 16384)
                except BlockingIOError:  # the caller was killed and took its request back
                    continue
                except OSError as error:
                    if error.errno in (errno.ENODEV, errno.ECONNABORTED):
                        return
                    raise
                self.dispatch(message)

    def dispatch(self, message: bytes) -> None:
        opcode, unique, node_id, thread = REQUEST.unpack_from(message)
        body = message[REQUEST.size :]
        if handler := self.remote.get(opcode):
            self.advance(unique, thread, handler(self.nodes[node_id].path, body))
        elif opcode == RELEASE:
            self.release(*U64.unpack_from(body))
            self.reply(unique)
        elif opcode == RELEASEDIR:
            del self.listings[U64.unpack_from(body)[0]]
            self.reply(unique)
        elif opcode == FORGET:
            self.forget(node_id, *U64.unpack_from(body))
        elif opcode == BATCH_FORGET:
            for item in FORGET_ONE.iter_unpack(body[8:]):
                self.forget(*item)
        elif opcode == STATFS:
            self.reply(unique, STATFS_OUT.pack(512, 255))
        elif opcode == INIT:
            readahead, offered = INIT_IN.unpack_from(body)
            flags = offered & (ASYNC_READ | ASYNC_DIO | PARALLEL_DIROPS | MAX_PAGES)
            self.reply(unique, INIT_OUT.pack(7, 31, readahead, flags, 1024, 1024, 4096, 1, MAX_READ // mmap.PAGESIZE))
        elif opcode != INTERRUPT:  # like NFS, give a wait up only for a fatal signal
            self.reply(unique, error=errno.ENOSYS)

    def reply(self, unique: int, data: bytes | memoryview = b"", error: int = 0) -> None:
        try:
            os.writev(self.device, (REPLY.pack(REPLY.size + len(data), -error, unique), data))
        except FileNotFoundError:  # the connection was aborted, which the next read reports
            return

    def add(self, counter: str, amount: int = 1) -> None:
        self.slots[SLOT[counter]] += amount

    def get(self, name: str) -> int:
        return self.slots[SLOT[name]]

    def chance(self, knob: str) -> bool:
        ppm = self.slots[SLOT[knob]]
        return ppm > 0 and self.random() * 1e6 < ppm

    def advance(self, unique: int, thread: int, job: Job, error: int = 0) -> None:
        try:
            job.throw(OSError(error, "injected")) if error else next(job)
        except StopIteration as done:
            self.reply(unique, done.value)
        except OSError as failure:
            self.reply(unique, error=failure.errno)
        else:
            self.start_trip(unique, thread, job)

    def start_trip(self, unique: int, thread: int, job: Job) -> None:
        self.add("trips")
        number, first = self.get("trips"), self.get("fail_from")
        trip = Trip(unique, thread, job, doomed=0 < first <= number < first + self.get("fail_count"))
        if (self.chance("stall_ppm") or number == self.get("stall_trip")) and self.get("stall_ms"):
            self.add("faults")
            trip.stalled_until = monotonic() + self.get("stall_ms") / 1e3
        if trip.stalled_until or self.get("hang"):
            self.add("waiting")
            self.held.append(trip)
        else:
            self.depart(trip)

    def poll_held(self, now: float) -> None:
        hang = self.get("hang")
        trips, self.held = self.held, []
        for trip in trips:
            if not hang and now >= trip.stalled_until:
                self.add("waiting", -1)
                self.depart(trip)
            elif hang != UNKILLABLE and is_dying(trip.thread):
                self.add("waiting", -1)
                self.advance(trip.unique, trip.thread, trip.job, errno.EINTR)
            else:
                self.held.append(trip)

    def depart(self, trip: Trip) -> None:
        if latency_us := self.get("latency_us"):
            heapq.heappush(self.in_flight, (monotonic() + latency_us / 1e6, trip.unique, trip))
        else:
            self.land(trip)

    def land(self, trip: Trip) -> None:
        error = 0
        if trip.doomed or self.chance("error_ppm"):
            self.add("faults")
            error = self.get("error_errno")
        self.advance(trip.unique, trip.thread, trip.job, error)

    def remember(self, path: bytes, inode: int) -> int:
        node_id = self.node_ids.get((path, inode))
        if node_id is None:
            node_id = self.node_ids[path, inode] = next(self.new_node_ids)
            self.nodes[node_id] = Node(path, inode)
            if node_id > KEPT_NODES and node_id % PRUNE_BATCH == 0:
                self.prune(range(node_id - KEPT_NODES, node_id - KEPT_NODES + PRUNE_BATCH))
        self.nodes[node_id].lookups += 1
        return node_id

    def prune(self, node_ids: range) -> None:
        """Ask for a FORGET of these nodes, which the kernel otherwise sends only when it is short of memory."""
        data = PRUNE_OUT.pack(len(node_ids)) + b"".join(map(U64.pack, node_ids))
        with contextlib.suppress(OSError):  # EINVAL before Linux 6.18
            os.write(self.device, REPLY.pack(REPLY.size + len(data), NOTIFY_PRUNE, 0) + data)

    def forget(self, node_id: int, lookups: int) -> None:
        node = self.nodes[node_id]
        node.lookups -= lookups
        if node.lookups <= 0 and node_id != 1:
            del self.nodes[node_id], self.node_ids[node.path, node.inode]

    def pack_attr(self, st: os.stat_result) -> bytes:
        atime, atime_ns = divmod(st.st_atime_ns, 10**9)
        mtime, mtime_ns = divmod(st.st_mtime_ns, 10**9)
        ctime, ctime_ns = divmod(st.st_ctime_ns, 10**9)
        if self.get("whole_seconds"):
            atime_ns = mtime_ns = ctime_ns = 0
        inode = st.st_ino + self.get("inode_shift")
        return ATTR.pack(
            inode, st.st_size, st.st_blocks, atime, mtime, ctime, atime_ns, mtime_ns, ctime_ns,
            st.st_mode, st.st_nlink, st.st_uid, st.st_gid, st.st_blksize,
        )  # fmt: skip

    def lookup(self, folder: bytes, body: bytes) -> Job:
        self.add("lookups")
        yield
        path = folder + b"/" + body[: body.index(0)]
        st = os.lstat(path)
        timeouts = (FOLDER_S, FOLDER_S) if stat.S_ISDIR(st.st_mode) else (self.get("cache_names_s"), FILE_ATTR_S)
        return ENTRY_OUT.pack(self.remember(path, st.st_ino), *timeouts) + self.pack_attr(st)

    def getattr(self, path: bytes, body: bytes) -> Job:
        self.add("lookups")
        yield
        return ATTR_OUT.pack(FILE_ATTR_S) + self.pack_attr(os.lstat(path))

    def readlink(self, path: bytes, body: bytes) -> Job:
        yield
        return os.readlink(path)

    def open(self, path: bytes, body: bytes) -> Job:
        self.add("opens")
        self.add("handles")
        handles = self.get("handles")
        if handles > self.get("peak_handles"):
            self.slots[SLOT["peak_handles"]] = handles
        try:
            yield
            if 0 < self.get("handle_limit") < handles:
                self.add("faults")
                self.add("refused")
                raise OSError(errno.EREMOTEIO, "too many handles")
            fd = os.open(path, os.O_RDONLY)
        except OSError:
            self.add("handles", -1)
            raise
        if self.get("zero_opens") > 0:
            self.add("zero_opens", -1)
            self.zeros_from[fd] = os.fstat(fd).st_size // 2
        elif self.chance("short_ppm"):
            self.ends_at[fd] = os.fstat(fd).st_size // 2
        else:
            return OPEN_OUT.pack(fd, 0)
        self.add("faults")
        # Through the page cache, other handles would see the damage, and an early end would shrink st_size.
        return OPEN_OUT.pack(fd, DIRECT_IO)

    def read(self, path: bytes, body: bytes) -> Job:
        fd, offset, size, flags = READ_IN.unpack_from(body)
        self.add("reads")
        yield
        if flags & os.O_DIRECT and self.get("no_direct"):
            raise OSError(errno.EINVAL, "no direct reads")
        if fd in self.ends_at:
            size = min(size, max(self.ends_at[fd] - offset, 0))
        size = os.preadv(fd, (self.buffer[:size],), offset)
        self.add("bytes_read", size)
        if fd in self.zeros_from:
            intact = min(size, max(self.zeros_from[fd] - offset, 0))
            self.buffer[intact:size] = bytes(size - intact)
        return self.buffer[:size]

    def release(self, fd: int) -> None:
        os.close(fd)
        self.ends_at.pop(fd, None)
        self.zeros_from.pop(fd, None)
        self.add("handles", -1)

    def opendir(self, path: bytes, body: bytes) -> Job:
        self.add("listings")
        yield
        handle = max(self.listings, default=0) + 1
        self.listings[handle] = pack_listing(path)
        return OPEN_OUT.pack(handle, 0)

    def readdir(self, path: bytes, body: bytes) -> Job:
        handle, offset, size, _ = READ_IN.unpack_from(body)
        # The kernel drops an entry that is cut short and asks for it again.
        entries = self.listings[handle][offset : offset + size]
        if entries:
            yield
        return entries


def main(source: str, mountpoint: str, control: str, seed: str, parent: str, names: str) -> None:
    import resource  # not at the top: Windows imports this module too, for its constants

    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    # The default slack would add up to 50 us to every trip.
    with contextlib.suppress(OSError), open("/proc/self/timerslack_ns", "w") as slack:
        slack.write("1000")
    slots = map_slots(control)
    try:
        device = mount(mountpoint, names)
    except subprocess.CalledProcessError as error:
        print(" ".join(error.stderr.split()))
        return
    try:
        os.set_blocking(device, False)
        print("ready", flush=True)
        Server(os.fsencode(source), device, slots, int(seed)).serve(int(parent))
    finally:
        os.close(device)
        unmount(mountpoint)


if __name__ == "__main__":
    main(*sys.argv[1:])
