"""The slowest read of a job that takes over a full cache of 400,000 entries."""

import argparse
import os
import random
import statistics
import subprocess
import sys
import time

import steadyfs

from . import common

SIZE = 1000
NEW_FILES = 3000
FILL = """
import sys, steadyfs
folder, count = sys.argv[1], int(sys.argv[2])
# Each of these spellings is an entry of its own, which saves making as many files.
names = (f"{folder}/{number // 1000}/{number % 1000}" for number in range(count))
assert steadyfs.prewarm(files=names).complete
"""


def make_old_files(folder, count):
    """A thousand files, under as many linked folders as it takes."""
    (folder / "0").mkdir(parents=True)
    for number in range(1000):
        (folder / "0" / str(number)).write_bytes(os.urandom(SIZE))
    for number in range(1, -(-count // 1000)):
        (folder / str(number)).symlink_to("0")


def size_of(cache):
    return sum(path.stat().st_size for path in cache.rglob("*") if path.is_file())


def packs_in(cache):
    return set(cache.rglob("pack-*"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entries", type=int, default=400_000)
    count = parser.parse_args().entries
    with common.workspace() as work:
        cache = work / "cache"
        make_old_files(work / "source/old", count)
        (work / "source/new").mkdir()
        for number in range(NEW_FILES):
            (work / f"source/new/{number}").write_bytes(os.urandom(20 * SIZE))
        room = count * 1500
        environment = {"STEADYFS_CACHE_DIR": str(cache), "STEADYFS_CACHE_MIN_FREE": "0"}
        environment["STEADYFS_CACHE_MAX_SIZE"] = str(room)
        with common.Mount(work / "source") as mount:
            subprocess.run(
                [sys.executable, "-c", FILL, mount.path / "old", str(count)], env=os.environ | environment, check=True
            )
            time.sleep(2)  # a pack that has just been written is not evicted
            old_packs = packs_in(cache)
            steadyfs.configure(cache_dir=cache, cache_max_size=size_of(cache), cache_min_free=0)
            mount.set(latency_us=2000)
            rows = []
            for epoch in ("Full, and not yet evicting", "Evicting"):
                times = []
                for number in random.sample(range(NEW_FILES), NEW_FILES):
                    began = time.perf_counter()
                    steadyfs.read_bytes(f"{mount.path}/new/{number}")
                    times.append((time.perf_counter() - began) * 1000)
                evicted = len(old_packs - packs_in(cache))
                rows.append([epoch, evicted, f"{statistics.median(times):.1f} ms", f"{max(times):.0f} ms"])
        common.print_table([f"{count:,} entries", "Packs evicted", "Median read", "Slowest read"], rows)


if __name__ == "__main__":
    main()
