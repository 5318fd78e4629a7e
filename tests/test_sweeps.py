"""Fail the Nth I/O call, for every N. Always: the right bytes or a documented error, and nothing left over."""

import errno
import io
import itertools
import math
import mmap
import os
import random
import shutil
import signal
import threading
from pathlib import Path

import pytest

import steadyfs
from steadyfs import _paths
from steadyfs._base import system
from steadyfs._cache import index, upkeep
from steadyfs._cache.cache import Cache
from steadyfs._cache.disk import Disk
from steadyfs._read import items
from steadyfs._runtime import current_runtime
from steadyfs._source.backend import ServerClock
from steadyfs._source.limiter import OpenLimiter

from .support import (
    KB,
    SkippingClock,
    assert_nothing_left,
    encoded,
    flush,
    make_files,
    new_job,
    open_store,
    picture,
    posix_only,
    write,
)

PATIENT = {"timeout": 10, "give_up_after": 60}
IMPATIENT = {"timeout": 0.03, "give_up_after": 0.06}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """So that a file of a few blocks takes few calls."""
    monkeypatch.setattr(items.Item, "whole_limit", 600 * KB)
    monkeypatch.setattr(items, "BLOCK_SIZE", 512 << 10)


def fresh(cache, **settings):
    new_job()
    shutil.rmtree(cache, ignore_errors=True)
    steadyfs.configure(**settings)


# The source


def visit(root, files):
    for name, data in [*files.items()] * 2:
        assert steadyfs.read_bytes(root / name) == data
    assert len(steadyfs.filesystem().ls(root, detail=True)) == len(files)


def sweep_source(mount, cache, for_good, code):
    rng = random.Random(0)
    files = {name: rng.randbytes(size) for name, size in [("small", 9 * KB), ("parts", 300 * KB), ("blocks", 700 * KB)]}
    for name, data in files.items():
        write(mount.source / name, data)
    nth = 1
    while True:
        fresh(cache, **IMPATIENT if for_good else PATIENT)
        mount.reset_counters()
        mount.set(error_errno=code, fail_from=nth, fail_count=10**9 if for_good else 1)
        try:
            visit(mount.path, files)
        except steadyfs.SourceUnavailableError:
            assert for_good
            if mount.counters()["trips"] < nth:  # a busy machine wore out its patience before any fault
                assert_nothing_left()
                continue
        reached = mount.counters()["trips"] >= nth
        mount.set(fail_from=0, fail_count=0)
        assert_nothing_left()
        new_job()
        steadyfs.configure(revalidate="never")  # so that whatever was kept is served
        visit(mount.path, files)
        if not reached:
            return nth
        nth += 1


@pytest.mark.parametrize(("for_good", "code"), [(False, "EREMOTEIO"), (False, "ESTALE"), (True, "EREMOTEIO")])
def test_each_round_trip_to_the_source_fails(mount, cache, for_good, code, both_ways_of_reading):
    assert sweep_source(mount, cache, for_good, getattr(errno, code)) > 20


def test_the_source_sweep_catches_a_slot_that_is_not_given_back(mount, cache, monkeypatch):
    release = OpenLimiter.release
    monkeypatch.setattr(OpenLimiter, "release", lambda self, slot, failed: failed or release(self, slot, failed))
    with pytest.raises(AssertionError, match="slots"):
        sweep_source(mount, cache, False, errno.EIO)


# The cache's disk


class Faults:
    """Calls `strike` from the Nth call to its disk, once it is armed. A write that is struck is left half done."""

    def __init__(self, disk=None):
        self.disk = (disk or Disk()).wrapped(self._wrap)
        self._lock = threading.Lock()
        self.arm(math.inf, None)

    def arm(self, nth, strike, for_good=True):
        self.calls, self._nth, self._strike, self._for_good = 0, nth, strike, for_good

    def _wrap(self, function):
        def call(*args):
            with self._lock:
                self.calls += 1
                struck = self.calls == self._nth or (self._for_good and self.calls > self._nth)
            if struck:
                if function is system.pwrite and len(args[1]) > index.CELL:  # less lies in one sector, so is not torn
                    function(args[0], args[1][: len(args[1]) // 2], args[2])
                self._strike()
            return function(*args)

        return function if function is Disk().remove_tree else call  # which reports no error


@pytest.fixture
def lifetime(cached, cache, monkeypatch):
    """A job that fills a small cache, grows its index, hits, evicts, rewrites packs and borrows a copy."""
    monkeypatch.setenv("STEADYFS_CACHE_MAX_SIZE", "700kB")
    monkeypatch.setenv("STEADYFS_REVALIDATE", "never")
    monkeypatch.setattr(ServerClock, "FINE_TICK", 0)
    old = make_files(cached, 55, 10, 1, "old/") | make_files(cached, 1, 500 * KB, 2, "old/large")
    new = make_files(cached, 2, 3 * KB, 3, "new/") | make_files(cached, 1, 300 * KB, 4, "new/large")
    steadyfs.prewarm(cached / "old")
    shutil.copytree(cache, cache.with_name("saved"))
    files = {"old/0000.bin": old["old/0000.bin"], **new}

    def restore(disk):
        new_job(SkippingClock(10), disk)  # by when no pack is still being written
        shutil.rmtree(cache)
        shutil.copytree(cache.with_name("saved"), cache)
        current_runtime().job.join("", "")

    def live(everything=False):
        for name, data in [*files.items()] * 3 + [*old.items()] * everything:
            assert steadyfs.read_bytes(cached / name) == data
            flush()  # so that the calls come in the same order each time
        with steadyfs.local_path(cached / "new/0000.bin") as path, open(path, "rb") as copy:
            assert copy.read() == new["new/0000.bin"]

    return restore, live


@pytest.fixture
def lifetime_of_copies(cached, cache, monkeypatch):
    """A job that reads a range of a large file, evicts a copy and its tree, completes the file and maps it."""
    monkeypatch.setenv("STEADYFS_CACHE_MAX_SIZE", "2MB")
    monkeypatch.setenv("STEADYFS_REVALIDATE", "never")
    monkeypatch.setattr(ServerClock, "FINE_TICK", 0)
    files = make_files(cached, 2, 1100 * KB)
    (old, _), (new, data) = files.items()
    steadyfs.cached_path(cached / old)
    shutil.copytree(cache, cache.with_name("saved"))

    def restore(disk):
        new_job(SkippingClock(10), disk)
        Disk().remove_tree(cache)
        shutil.copytree(cache.with_name("saved"), cache)
        current_runtime().job.join("", "")

    def live(everything=False):
        with steadyfs.open(cached / new) as file:
            assert file.read(10) == data[:10]
            flush()
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as memory:
                assert memory[:] == data
        for name in list(files)[not everything :]:
            assert Path(steadyfs.cached_path(cached / name)).read_bytes() == files[name]
        _paths._loans._removals.close()  # as at exit

    return restore, live


@pytest.fixture
def lifetime_of_pixels(cached, cache, monkeypatch):
    """A job that keeps pixels, is served them, and evicts them for a file."""
    for name, value in {"CACHE_MAX_SIZE": "200kB", "REVALIDATE": "never", "KEEP_PIXELS": "true"}.items():
        monkeypatch.setenv(f"STEADYFS_{name}", value)
    monkeypatch.setattr(ServerClock, "FINE_TICK", 0)
    path, data = write(cached / "a.jpg", encoded(picture(0, (190, 190)), "JPEG", quality=10)), bytes(100 * KB)
    expected = {size: steadyfs.load_image(io.BytesIO(path.read_bytes()), size=size) for size in (None, 20)}
    write(cached / "other", data)

    def restore(disk):
        new_job(SkippingClock(10), disk)
        shutil.rmtree(cache, ignore_errors=True)
        current_runtime().job.join("", "")

    def live(everything=False):
        for size, image in [*expected.items()] * 2:
            assert steadyfs.load_image(path, size=size) == image
            flush()
        assert steadyfs.read_bytes(cached / "other") == data
        flush()

    return restore, live


each_lifetime = pytest.mark.parametrize("kind", ["lifetime", "lifetime_of_copies", "lifetime_of_pixels"])


def sweep_disk(lifetime, for_good):
    restore, live = lifetime

    def fail():
        raise OSError(errno.EIO, "Input/output error")

    for nth in itertools.count(1):
        faults = Faults()
        restore(faults.disk)
        faults.arm(nth, fail, for_good)
        live()
        calls = faults.calls
        faults.arm(math.inf, None)
        assert_nothing_left()
        new_job()
        live(everything=nth % 8 == 0)
        if calls < nth:
            return nth


@posix_only
@pytest.mark.parametrize("for_good", [False, True])
@each_lifetime
def test_each_call_to_the_cache_disk_fails(request, kind, for_good):
    assert sweep_disk(request.getfixturevalue(kind), for_good) > 70


@posix_only
def test_the_disk_sweep_catches_a_cache_error_that_reaches_the_reader(lifetime, monkeypatch):
    def reraise(self, error):
        raise ValueError("planted")

    monkeypatch.setattr(Cache, "_failed", reraise)
    with pytest.raises(ValueError, match="planted"):
        sweep_disk(lifetime, False)


# Kills


def sweep_kills(lifetime, disk=None):
    restore, live = lifetime
    for nth in itertools.count(1):
        faults = Faults(disk)
        restore(faults.disk)
        if not (child := os.fork()):
            try:
                faults.arm(nth, lambda: os.kill(os.getpid(), signal.SIGKILL))
                live()
                os._exit(0)
            finally:
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL)
        new_job()
        assert upkeep.verify(open_store()).damaged == 0
        live(everything=nth % 8 == 0)
        if not status:
            return nth


@posix_only
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@each_lifetime
def test_a_kill_at_each_step(request, kind):
    assert sweep_kills(request.getfixturevalue(kind)) > 70


@posix_only
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_the_kill_sweep_catches_an_entry_that_is_published_before_its_bytes(lifetime):
    later, is_published = [], []

    def write_bytes_last(fd, data, offset):
        if len(data) > 3 * KB and len(data) % index.BUCKET:
            later.append((fd, data, offset))
        else:
            system.pwrite(fd, data, offset)
            is_published.append(len(data) == index.CELL)

    def read_after_writing(*args):
        while later and is_published[-1]:
            system.pwrite(*later.pop())
        return system.pread(*args)

    with pytest.raises(AssertionError, match="damaged"):
        sweep_kills(lifetime, Disk(pwrite=write_bytes_last, pread=read_after_writing))
