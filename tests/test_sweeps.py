"""Fail the Nth I/O call, for every N. Always: the right bytes or a documented error, and nothing left over."""

import errno
import itertools
import os
import random
import shutil
import signal
import threading
import types

import pytest

import steadyfs
from steadyfs._base import descriptor, locks, system
from steadyfs._cache import cache as cache_module
from steadyfs._cache import index, loans, packs, store, upkeep
from steadyfs._read import blocks, process, reader, stream
from steadyfs._source import mounted, slots

from .support import KB, assert_nothing_left, make_files, new_job, posix_only, write

PATIENT = {"timeout": 10, "give_up_after": 60}
IMPATIENT = {"timeout": 0.03, "give_up_after": 0.06}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """So that a file of a few blocks takes few calls."""
    monkeypatch.setattr(mounted, "WHOLE_LIMIT", 600 * KB)
    for module in (reader, blocks, stream):
        monkeypatch.setattr(module, "BLOCK_SIZE", 400 * KB)


def fresh(cache, **settings):
    shutil.rmtree(cache, ignore_errors=True)
    new_job()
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
    assert sweep_source(mount, cache, for_good, getattr(errno, code)) > 25


def test_the_source_sweep_catches_a_slot_that_is_not_given_back(mount, cache, monkeypatch):
    release = slots.Slots.release
    monkeypatch.setattr(slots.Slots, "release", lambda self, slot, failed: failed or release(self, slot, failed))
    with pytest.raises(AssertionError, match="slots"):
        sweep_source(mount, cache, False, errno.EIO)


# The cache's disk

CALLS = (
    "allocate",
    "pread",
    "pwrite",
    "pwritev",
    "scandir",
    "stat",
    "lstat",
    "open",
    "fstat",
    "truncate",
)
CALLS += ("ftruncate", "unlink", "makedirs", "disk_usage", "mkdtemp", "TemporaryFile")


class Disk:
    """Calls `strike` from the Nth I/O call that the cache makes. A write that is struck is left half done."""

    def __init__(self, patch, nth, strike, for_good=True):
        self.calls, self._nth, self._strike, self._for_good = 0, nth, strike, for_good
        self._lock = threading.Lock()
        for module in (index, packs, store, loans, locks, descriptor, system):
            for name, value in list(vars(module).items()):
                if isinstance(value, types.ModuleType) and name in ("os", "shutil", "tempfile"):
                    patch.setattr(
                        module, name, types.SimpleNamespace(**{n: self._wrap(n, v) for n, v in vars(value).items()})
                    )
                elif module is not system:
                    patch.setattr(module, name, self._wrap(name, value))

    def _wrap(self, name, function):
        def call(*args, **kwargs):
            if kwargs.get("dir", "") is None:  # the system's temporary folder is another disk
                return function(*args, **kwargs)
            with self._lock:
                self.calls += 1
                struck = self.calls == self._nth or (self._for_good and self.calls > self._nth)
            if struck:
                if name.endswith("pwrite") and len(args[1]) > index.SLOT:  # less is never torn: it lies in one sector
                    function(args[0], args[1][: len(args[1]) // 2], args[2])
                self._strike()
            return function(*args, **kwargs)

        return call if name in CALLS else function


@pytest.fixture
def lifetime(cached, cache, monkeypatch):
    """A job that fills a small cache, grows its index, hits, evicts, rewrites packs and borrows a copy."""
    monkeypatch.setenv("STEADYFS_CACHE_MAX_SIZE", "700kB")
    monkeypatch.setenv("STEADYFS_REVALIDATE", "never")
    monkeypatch.setattr(mounted.ServerClock, "FINE_TICK", 0)
    monkeypatch.setattr("steadyfs._cache.space._STILL_BEING_WRITTEN", 0)
    old = make_files(cached, 55, 10, 1, "old/") | make_files(cached, 1, 500 * KB, 2, "old/large")
    new = make_files(cached, 2, 3 * KB, 3, "new/") | make_files(cached, 1, 300 * KB, 4, "new/large")
    steadyfs.prewarm(cached / "old")
    shutil.copytree(cache, cache.with_name("saved"))
    files = {"old/0000.bin": old["old/0000.bin"], **new}

    def restore():
        fresh(cache)
        shutil.copytree(cache.with_name("saved"), cache)
        process.current().job.join("", "")

    def live(everything=False):
        for name, data in [*files.items()] * 3 + [*old.items()] * everything:
            assert steadyfs.read_bytes(cached / name) == data
        with steadyfs.local_path(cached / "new/0000.bin") as path, open(path, "rb") as copy:
            assert copy.read() == new["new/0000.bin"]

    return restore, live


def sweep_disk(lifetime, monkeypatch, for_good):
    restore, live = lifetime

    def fail():
        raise OSError(errno.EIO, "Input/output error")

    for nth in itertools.count(1):
        restore()
        with monkeypatch.context() as patch:
            disk = Disk(patch, nth, fail, for_good)
            live()
        assert_nothing_left()
        new_job()
        live(everything=nth % 8 == 0)
        if disk.calls < nth:
            return nth


@posix_only
@pytest.mark.parametrize("for_good", [False, True])
def test_each_call_to_the_cache_disk_fails(lifetime, monkeypatch, for_good):
    assert sweep_disk(lifetime, monkeypatch, for_good) > 100


@posix_only
def test_the_disk_sweep_catches_a_cache_error_that_reaches_the_reader(lifetime, monkeypatch):
    def reraise(self, error):
        raise ValueError("planted")

    monkeypatch.setattr(cache_module.Cache, "_failed", reraise)
    with pytest.raises(ValueError, match="planted"):
        sweep_disk(lifetime, monkeypatch, False)


# Kills


def sweep_kills(lifetime, monkeypatch):
    restore, live = lifetime
    for nth in itertools.count(1):
        restore()
        if not (child := os.fork()):
            try:
                Disk(monkeypatch, nth, lambda: os.kill(os.getpid(), signal.SIGKILL))
                live()
                os._exit(0)
            finally:
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL)
        new_job()
        owner = process.current()
        assert upkeep.verify(store.Store(owner.cache.folder, owner.cache_settings)).damaged == 0
        live(everything=nth % 8 == 0)
        if not status:
            return nth


@posix_only
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_kill_at_each_step(lifetime, monkeypatch):
    assert sweep_kills(lifetime, monkeypatch) > 100


@posix_only
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_the_kill_sweep_catches_an_entry_that_is_published_before_its_bytes(lifetime, monkeypatch):
    enter, later = store.Store._enter, []

    def enter_and_then_write(self, *args):
        enter(self, *args)
        while later:
            index.pwrite(*later.pop())

    monkeypatch.setattr(store, "pwrite", lambda *args: later.append(args))
    monkeypatch.setattr(store.Store, "_enter", enter_and_then_write)
    with pytest.raises(AssertionError, match="damaged"):
        sweep_kills(lifetime, monkeypatch)
