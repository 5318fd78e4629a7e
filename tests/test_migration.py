"""A cache of format 1 opens whole."""

import itertools
import os
import random
import shutil
import signal
import struct
import time

import pytest
from xxhash import xxh3_64_intdigest, xxh3_128_intdigest, xxh32_intdigest

import steadyfs
from steadyfs._base.system import user
from steadyfs._cache import migration, upkeep
from steadyfs._cache.disk import Disk
from steadyfs._read.items import FileItem
from steadyfs._runtime import current_runtime

from .support import KB, MB, disk_use, flush, new_job, open_store, posix_only, report, write
from .test_sweeps import Faults

WHOLE, SIZE, BLOCK = range(3)


def write_format_1(folder, entries, pack_size):
    """From the format's description, with one bucket. Each entry is a name, a tag, a kind and bytes."""
    cells, packs = b"", [b""]
    for name, tag, kind, data in entries:
        if len(packs[-1]) >= pack_size:
            packs.append(b"")
        key = xxh3_128_intdigest(name)
        checksum, now = xxh3_64_intdigest(data) ^ key >> 64 ^ tag ^ kind, time.time()
        place = len(packs), len(packs[-1]), len(data), len(name)
        seal = xxh32_intdigest(struct.pack("<Qd", checksum, now))
        cells += struct.pack("<QQQIIIHHIIdd", key % 2**64, tag, checksum, *place, kind, 1, seal, now, now)
        packs[-1] += data + name
    header = struct.pack("<QQQQ", 1, len(packs), len(packs[-1]), sum(map(len, packs[:-1])))
    header += struct.pack("<Q", xxh3_64_intdigest(header))
    write(folder / "index", header.ljust(4096, b"\0") + cells.ljust(4096, b"\0"))
    for number, pack in enumerate(packs, 1):
        write(folder / f"pack-{number:08x}", pack)


@pytest.fixture
def old_cache(cached, cache, monkeypatch):
    """Puts one in place, with blocks of that size, and gives its files."""

    def make(block_size, blocks):
        monkeypatch.setattr(migration, "_BLOCK_SIZE", block_size)
        rng = random.Random(0)
        sizes = {"small": KB, "medium": 1100 * KB, "large": blocks * block_size - 7, "other": 3 * KB}
        files = {write(cached / name, data): data for name, size in sizes.items() for data in [rng.randbytes(size)]}
        entries = []
        for path, data in files.items():
            target = current_runtime().router.locate(path)
            name, tag = target.cache_name, current_runtime().reader.get(FileItem(target)).version.tag
            if path.name != "large":
                entries.append((name, tag, WHOLE, data))
                continue
            entries.append((name, tag, SIZE, len(data).to_bytes(8, "little")))
            for number in range(blocks):
                entries.append((b"%s\0%d" % (name, number), tag, BLOCK, data[number * block_size :][:block_size]))
        new_job()
        shutil.rmtree(cache)
        write_format_1(cache / f"steadyfs-v1-{user()}", entries, block_size)
        return files

    return make


def assert_whole(files):
    assert all(steadyfs.read_bytes(path) == data for path, data in files.items())
    assert steadyfs.stats()["bytes_from_source"] == 0


@pytest.mark.parametrize("revalidate", ["always", "never"])
def test_it_opens_whole_and_never_takes_much_more_room(old_cache, cache, warned, revalidate):
    def note_use(*args):
        uses.append(sum(file.stat().st_size for file in cache.glob("*/pack-*")) + open_copies())
        os.truncate(*args)

    def open_copies():
        return sum(getattr(file.stat(), "st_blocks", 0) * 512 for file in cache.glob("*/copies/*"))

    files, uses = old_cache(4 << 20, 10), []
    before = disk_use(cache)
    new_job(disk=Disk(truncate=note_use))
    steadyfs.configure(revalidate=revalidate, cache_max_size=before + 100 * KB)
    assert_whole(files)
    assert before < max(uses) < before + 6 * MB
    assert disk_use(cache) < before + 200 * KB and not list(cache.glob("*-v1-*/*")) and warned() == []
    assert report("verify").items() >= {"entries": 4, "damaged": 0}.items()


def test_the_commands_see_it_before_any_read(old_cache):
    files = old_cache(1 << 20, 3)
    assert report("status")["cache"]["size"] > 4 * MB
    assert report("verify")["damaged"] == 0
    new_job()
    assert_whole(files)


@posix_only
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_kill_at_each_step(old_cache, cache):
    files = old_cache(768 << 10, 2)
    shutil.move(cache, saved := cache.with_name("saved"))
    for nth in itertools.count(1):
        faults = Faults()
        new_job(disk=faults.disk)
        shutil.rmtree(cache, ignore_errors=True)
        shutil.copytree(saved, cache)
        if not (child := os.fork()):
            try:
                faults.arm(nth, lambda: os.kill(os.getpid(), signal.SIGKILL))
                current_runtime().cache.store()
                current_runtime().cache._converter.join()
                os._exit(0)
            finally:
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL)
        new_job()
        assert_whole(files)
        flush()
        assert upkeep.verify(open_store()).damaged == 0
        if not status:
            break
    assert nth > 100
