"""Many workers, mixed faults, random kills, a small cache and a changing source: `make soak`.

Every file's bytes follow from its name and the version in its first line, so each read can be checked alone.
Each worker must get through its share of the reads; one that is killed is replaced and goes on where it stopped.
"""

import argparse
import errno
import gc
import multiprocessing
import random
import tempfile
import threading
import time
from pathlib import Path

import psutil

import steadyfs

from .rigs.fuse_mount import FaultyMount
from .support import disk_use

FILES, WORKERS, ROOM, WINDOW = 4000, 6, 12_000_000, 100
STEADY = 2  # these workers are never killed, so that a leak has time to show
FAULTS = [{}, {}, {"error_ppm": 100_000}, {"short_ppm": 100_000}, {"stall_ppm": 100}, {"handle_limit": 12}]
HEALTHY = {"error_ppm": 0, "short_ppm": 0, "stall_ppm": 0, "handle_limit": 0, "hang": 0}


def content(number, version):
    line = b"%d %d\n" % (number, version)
    return line * (30_000 if number % 400 == 0 else 100 + (number * 7 + version) % 700)


def work(worker, root, share, done, versions, usage):
    """Exits with an error on the first wrong byte. `versions` holds the oldest that a read may now return."""
    rng = random.Random()
    while done[worker] < share:
        numbers = rng.sample(range(FILES), min(WINDOW, share - done[worker]))
        oldest = [versions[number] for number in numbers]
        steadyfs.prefetch(f"{root}/{number}" for number in numbers[5:])
        for number, floor in zip(numbers, oldest, strict=True):
            data = steadyfs.read_bytes(f"{root}/{number}")
            version = int(data.split(None, 2)[1])
            assert data == content(number, version), f"wrong bytes for file {number}"
            assert version >= floor, f"file {number} is stale"
            done[worker] += 1
        if worker < STEADY and done[worker] % (share // 40 // WINDOW * WINDOW or WINDOW) == 0:
            gc.collect()
            me = psutil.Process()
            usage.put((worker, done[worker] / share, me.memory_info().rss, threading.active_count(), me.num_fds()))


def stir(source, mount, versions, rng):
    """A tenth of a second of trouble. Hangs end before `timeout`, after which a stale copy would be allowed."""
    for number in rng.sample(range(FILES), 3):
        (source / "draft").write_bytes(content(number, versions[number] + 1))
        (source / "draft").replace(source / str(number))
        versions[number] += 1
    if rng.random() < 0.1:
        code = rng.choice([errno.EREMOTEIO, errno.ESTALE, errno.EIO, errno.ENOTCONN])
        mount.set(**{**HEALTHY, **rng.choice(FAULTS)}, error_errno=code)
    mount.set(hang=int(rng.random() < 0.02))
    time.sleep(0.1)


def soak(folder, reads, seconds):
    source, cache = folder / "source", folder / "cache"
    source.mkdir()
    for number in range(FILES):
        (source / str(number)).write_bytes(content(number, 0))
    steadyfs.configure(cache_dir=cache, cache_max_size=ROOM, cache_min_free=0)
    context, rng, share = multiprocessing.get_context("fork"), random.Random(0), -(-reads // WORKERS)
    done, versions, usage = context.RawArray("q", WORKERS), context.RawArray("q", FILES), context.SimpleQueue()
    kills, fullest, samples, deadline = 0, 0, [], time.monotonic() + seconds
    with FaultyMount(source, latency_us=200, stall_ms=1500) as mount:

        def start(worker):
            process = context.Process(target=work, args=(worker, mount.path, share, done, versions, usage), daemon=True)
            process.start()
            return process

        workers = [start(worker) for worker in range(WORKERS)]
        while any(worker.is_alive() for worker in workers):
            assert time.monotonic() < deadline, f"only {sum(done):,} reads in {seconds} s"
            assert not any(worker.exitcode for worker in workers), "a worker failed"
            stir(source, mount, versions, rng)
            if rng.random() < 0.1 and workers[victim := rng.randrange(STEADY, WORKERS)].is_alive():
                workers[victim].kill()
                workers[victim].join()
                workers[victim], kills = start(victim), kills + 1
            fullest = max(fullest, disk_use(cache))
            while not usage.empty():
                samples.append(usage.get())
        faults = mount.counters()["faults"]
    assert not any(worker.exitcode for worker in workers), "a worker failed"
    assert list(done) == [share] * WORKERS, "samples were lost"
    print(f"{sum(done):,} reads, all right; {faults:,} faults, {kills} kills, {sum(versions):,} changes")
    print(f"The cache held {fullest / ROOM:.1%} of max_size at most; hits: {steadyfs.stats()['hits']:,}")
    assert fullest <= 1.05 * ROOM
    for name, column, slack in [("Memory", 2, 8_000_000), ("Threads", 3, 24), ("Descriptors", 4, 24)]:
        early, late = (max(row[column] for row in samples if start < row[1] <= start + 0.4) for start in (0.1, 0.6))
        print(f"{name}: at most {early:,} early on, and {late:,} near the end")
        assert late <= early + slack


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reads", type=int, default=1_000_000)
    parser.add_argument("--seconds", type=int, default=900, help="fail if it takes longer")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="steadyfs-soak-") as folder:
        soak(Path(folder), arguments.reads, arguments.seconds)


if __name__ == "__main__":
    main()
