"""A read-only FUSE mirror of a folder that is as slow and unreliable as a test asks. Needs only `fusermount3`.

    with FaultyMount(photos, latency_us=2000) as mount:
        mount.set(error_ppm=50_000)
        (mount.path / "cat.jpg").read_bytes()
        print(mount.counters())

A stat by path is one round trip, an open two, and each read of up to 128 kB one. File data is not kept between
opens, and names of files are not kept at all; attributes are kept for 3 s and folders for 60 s.

Knobs, all integers, 0 for off:

    latency_us             added to every trip
    error_errno            what a failing trip fails with (default EREMOTEIO)
    error_ppm              share of trips that fail, in parts per million
    fail_from, fail_count  that many trips fail, from that one on; the first after `reset_counters` is 1
    stall_ms               how long a stalled trip waits, give or take 20 ms
    stall_ppm, stall_trip  share of trips that stall; one trip that stalls
    hang                   every trip blocks: 1 until a fatal signal, as on a hard NFS mount; 2 even then
    short_ppm              share of opens that end halfway, with no error and the full size in fstat
    zero_opens             that many opens deliver zeros for the second half, with no error; counts down
    handle_limit           an open beyond that many at once fails with EREMOTEIO
    cache_names_s          how long the kernel keeps the name of a file
    whole_seconds          1 truncates timestamps to seconds
    no_direct              1 fails reads under O_DIRECT with EINVAL
    inode_shift            added to every inode number

Counters: trips, lookups (with attribute fetches), opens, reads, bytes_read, listings, faults (injected, of any
kind), refused (by handle_limit), peak_handles, and the current handles and waiting (hung or stalled trips).

The kernel reports a close a moment late, so handles can read high. It also hides some failed trips by trying
again: a read-ahead, and in older kernels such as 6.1 the lookup of a name that it has seen before.
"""

from __future__ import annotations

import errno
import functools
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.rigs import fuse_server
from tests.rigs.fuse_server import GAUGES, KNOBS, SLOT, TOTALS


class MountError(RuntimeError):
    pass


@functools.cache
def unavailable() -> str | None:
    """Why FUSE cannot be used here, or None if it can."""
    if not shutil.which("fusermount3"):
        return "fusermount3 is missing (Debian package fuse3)"
    try:
        with tempfile.TemporaryDirectory() as source, FaultyMount(source):
            return None
    except MountError as error:
        return str(error)


class FaultyMount:
    """Shows `source` at `path` from construction until `close`. Write to `source` to change a file on the server.

    Its type in the mount table is "fuse." and `kind`, or just "fuse" if that is empty. Its source there is `name`.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        *,
        seed: int = 0,
        kind: str = "faulty",
        name: str = "faulty:/export",
        **knobs: int,
    ) -> None:
        self.source = Path(source).resolve(strict=True)
        self._seed = seed
        self._names = f"fsname={name}" + (kind and f",subtype={kind}")
        self._server: subprocess.Popen[str] | None = None
        self._mounted = False
        home = Path(tempfile.mkdtemp(prefix="faulty-")).resolve()
        self.path = home / "mnt"
        self.path.mkdir()
        self._control = home / "control"
        self._control.write_bytes(bytes(8 * len(SLOT)))
        self._slots = fuse_server.map_slots(self._control)
        try:
            self.set(**{"error_errno": errno.EREMOTEIO, **knobs})
            self.remount()
        except BaseException:
            self.close()
            raise

    def set(self, **knobs: int) -> None:
        if unknown := knobs.keys() - KNOBS:
            raise TypeError(f"unknown knobs: {sorted(unknown)}")
        for name, value in knobs.items():
            self._slots[SLOT[name]] = value

    def counters(self) -> dict[str, int]:
        return {name: self._slots[SLOT[name]] for name in TOTALS + GAUGES}

    def reset_counters(self) -> None:
        """Call it while nothing reads: it is not locked against the server's increments."""
        for name in TOTALS:
            self._slots[SLOT[name]] = 0

    def drop(self) -> None:
        """Kill the server and leave the dead mount: calls in progress give ECONNABORTED, later ones ENOTCONN."""
        if self._server:
            self._server.kill()
            self._server.wait()
            self._server = None
        for name in GAUGES:
            self._slots[SLOT[name]] = 0

    def unmount(self) -> None:
        """Leave `path` as an empty local folder."""
        self.drop()
        if self._mounted:
            fuse_server.unmount(self.path)
            self._mounted = False

    def remount(self) -> None:
        """Start a new server at the same path, whatever the state of the old one. Knobs and totals carry over."""
        self.unmount()
        arguments = [self.source, self.path, self._control, str(self._seed), str(os.getpid()), self._names]
        # In a session of its own, so that a signal to the test's process group does not leave a dead mount.
        self._server = subprocess.Popen(
            [sys.executable, "-I", "-S", fuse_server.__file__, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        with self._server.stdout as output:
            answer = output.readline().strip()
        if answer != "ready":
            raise MountError(f"cannot mount FUSE: {answer or 'the server crashed'}")
        self._mounted = True

    def close(self) -> None:
        self.unmount()
        shutil.rmtree(self.path.parent, ignore_errors=True)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
