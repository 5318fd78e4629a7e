"""A million files: prewarm's memory and pace, and a hit in a large cache beside one in a small cache."""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import psutil

from . import common
from .interfaces import stream

STATUS = [sys.executable, "-m", "steadyfs", "status"]
PREWARM = """
import json, sys, steadyfs
tenths = []
def progress(report):
    while report.done >= (len(tenths) + 1) * int(sys.argv[2]) // 10:
        tenths.append(report.seconds)
assert steadyfs.prewarm(sys.argv[1], progress=progress).fetched == int(sys.argv[2])
print(json.dumps(tenths))
"""
# Each file is read once, in either cache: a job's first use of an entry also writes to the index.
HITS = """
import random, sys, time, steadyfs
root, count, width = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
paths = [f"{root}/{n // width}/{n}.jpg" for n in random.sample(range(count), 10_000)]
began = time.perf_counter()
steadyfs.read_bytes(paths[0])
first = time.perf_counter()
for path in paths:
    steadyfs.read_bytes(path)
assert not steadyfs.stats()["misses"]
print((first - began) * 1e3, (time.perf_counter() - first) / len(paths) * 1e6)
"""


def fill(mount, count, environment):
    """The seconds that each tenth took, the peak memory of all processes, and the slowest `status`."""
    peak = slowest = 0
    with subprocess.Popen([sys.executable, "-c", PREWARM, mount.path, str(count)], stdout=-1, env=environment) as child:
        for tick in range(sys.maxsize):
            try:
                family = [psutil.Process(child.pid), *psutil.Process(child.pid).children()]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            except psutil.Error:
                pass
            finished = child.poll() is not None
            if finished or tick % 100 == 3:
                began = time.perf_counter()
                # In a session of its own, as from another terminal, which Linux schedules apart.
                subprocess.run(STATUS, capture_output=True, env=environment, check=True, start_new_session=True)
                slowest = max(slowest, time.perf_counter() - began)
            if finished:
                break
            time.sleep(0.2)
        ends = json.load(child.stdout)
    return [end - start for start, end in zip([0, *ends], ends, strict=False)], peak, slowest


def hits(mount, count, width, environment):
    """A process's first read in ms, and a hit in µs, with the whole cache in the kernel's page cache."""
    for file in filter(Path.is_file, Path(environment["STEADYFS_CACHE_DIR"]).rglob("*")):
        stream(open, file)
    argv = [sys.executable, "-c", HITS, mount.path, str(count), str(width)]
    return map(float, subprocess.check_output(argv, env={**environment, "STEADYFS_REVALIDATE": "never"}).split())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=1_000_000)
    parser.add_argument("--per-folder", type=int, default=1000)
    arguments = parser.parse_args()
    width, rows, runs = arguments.per_folder, [], []
    with common.workspace() as work, contextlib.ExitStack() as stack:
        for count in (10_000, arguments.files):
            for number in range(count):
                if number % width == 0:
                    folder = common.fresh(work / f"data{count}" / str(number // width))
                (folder / f"{number}.jpg").write_bytes(b"%01000d" % number)
            os.sync()
            mount = stack.enter_context(common.Mount(work / f"data{count}", latency_us=2000))
            environment = {**os.environ, "STEADYFS_CACHE_DIR": f"{work}/cache{count}", "STEADYFS_CACHE_MIN_FREE": "0"}
            tenths, peak, status = fill(mount, count, environment)
            first, last = (f"{tenths[which]:.1f} s" for which in (0, -1))
            rows.append([f"{count:,}", first, last, f"{peak / 1e6:.0f} MB", f"{status:.2f} s"])
            runs.append(partial(hits, mount, count, width, environment))
        os.sync()
        rounds = [[run() for run in runs] for _ in range(8)][1:]
    for row, results in zip(rows, zip(*rounds, strict=True), strict=True):
        first, hit = map(statistics.median, zip(*results, strict=True))
        row += [f"{first:.1f} ms", f"{hit:.1f} µs"]
    prewarm = ["Prewarm, first tenth", "Last tenth", "Memory", "`status`"]
    common.print_table(["Files of 1 kB", *prewarm, "A process's first read", "A hit"], rows)


if __name__ == "__main__":
    main()
