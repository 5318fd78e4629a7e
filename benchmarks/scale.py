"""A million files: prewarm's memory and pace, and a hit in a large cache beside one in a small cache."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time

import psutil

from . import common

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
            if tick % 100 == 3:
                began = time.perf_counter()
                subprocess.run(
                    [sys.executable, "-m", "steadyfs", "status"], capture_output=True, env=environment, check=True
                )
                slowest = max(slowest, time.perf_counter() - began)
            if child.poll() is not None:
                break
            time.sleep(0.2)
        ends = json.load(child.stdout)
    return [end - start for start, end in zip([0, *ends], ends, strict=False)], peak, slowest


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=1_000_000)
    parser.add_argument("--per-folder", type=int, default=1000)
    arguments = parser.parse_args()
    counts, width, rows = (10_000, arguments.files), arguments.per_folder, []
    with common.workspace() as work:
        for count in counts:
            for number in range(count):
                if number % width == 0:
                    folder = common.fresh(work / f"data{count}" / str(number // width))
                (folder / f"{number}.jpg").write_bytes(b"%01000d" % number)
        with (
            common.Mount(work / f"data{counts[0]}", latency_us=2000) as small,
            common.Mount(work / f"data{counts[1]}", latency_us=2000) as large,
        ):
            runs = []
            for count, mount in zip(counts, (small, large), strict=True):
                environment = {
                    **os.environ,
                    "STEADYFS_CACHE_DIR": str(work / f"cache{count}"),
                    "STEADYFS_CACHE_MIN_FREE": "0",
                }
                tenths, peak, status = fill(mount, count, environment)
                rows.append(
                    [
                        f"{count:,}",
                        f"{tenths[0]:.1f} s",
                        f"{tenths[-1]:.1f} s",
                        f"{peak / 1e6:.0f} MB",
                        f"{status:.2f} s",
                    ]
                )
                runs.append(
                    (
                        [sys.executable, "-c", HITS, mount.path, str(count), str(width)],
                        {**environment, "STEADYFS_REVALIDATE": "never"},
                    )
                )
            os.sync()
            rounds = [
                [subprocess.check_output(argv, env=environment).split() for argv, environment in runs] for _ in range(8)
            ][1:]
        for row, results in zip(rows, zip(*rounds, strict=True), strict=True):
            first, hit = (statistics.median(map(float, column)) for column in zip(*results, strict=True))
            row += [f"{first:.1f} ms", f"{hit:.1f} µs"]
    common.print_table(
        [
            "Files of 1 kB",
            "Prewarm, first tenth",
            "Last tenth",
            "Memory",
            "`status`",
            "A process's first read",
            "A hit",
        ],
        rows,
    )


if __name__ == "__main__":
    main()
