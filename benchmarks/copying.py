"""Whole processes side by side: `steadyfs prewarm` against parallel copies, and one large file against `cp`."""

import argparse
import hashlib
import itertools
import os
import random
import shutil
import statistics
import subprocess
import sys
import time

from . import common

STREAM = """
import hashlib, sys, steadyfs
digest = hashlib.sha1()
with steadyfs.open(sys.argv[1]) as file:
    while chunk := file.read(1 << 20):
        digest.update(chunk if sys.argv[2:] else b"")
print(digest.hexdigest(), int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) // 1000)
"""
FIRST = "import sys, steadyfs; steadyfs.open(sys.argv[1]).read(4096)"
COPY = 'find . -type d | (cd "$0" && xargs mkdir -p) && find . -type f | xargs -P64 -n64 cp --parents -t "$0"'


def run(argv, folder, to, **knobs):
    """Seconds and output, with an empty destination and no writes pending. "{}" in `argv` is the mount.

    The mount is new, so that no command pays for dropping the pages that another one left in the kernel's cache.
    """
    environment = {**os.environ, "STEADYFS_CACHE_DIR": str(common.fresh(to)), "STEADYFS_CACHE_MIN_FREE": "0"}
    os.sync()
    with common.Mount(folder, latency_us=2000, **knobs) as mount:
        argv = [str(word).replace("{}", str(mount.path)) for word in argv]
        began = time.perf_counter()
        out = subprocess.check_output(argv, env=environment, text=True)
        return time.perf_counter() - began, out


def medians(commands, folder, to, rounds):
    """After a round that is not counted. The order varies, as each command meets the memory that the last one freed."""
    orders = itertools.islice(itertools.cycle(itertools.permutations(commands)), rounds + 1)
    times = [{name: run(commands[name], folder, to)[0] for name in order} for order in orders][1:]
    return {name: statistics.median(one[name] for one in times) for name in commands}


def many_files(work, rounds):
    to = work / "to"
    commands = {
        "steadyfs": [sys.executable, "-m", "steadyfs", "prewarm", "{}"],
        "`xargs -P64 cp`": ["sh", "-c", f'cd "$1" && {COPY}', to, "{}"],
    }
    if shutil.which("rclone"):
        commands["`rclone copy --transfers 64`"] = ["rclone", "copy", "--config=", "--transfers=64", "{}", to]
    for kind, count in {"photos": 8000, "thumbnails": 20_000}.items():
        common.make_images(work / kind, kind, count)
        times = medians(commands, work / kind, to, rounds)
        ours = times.pop("steadyfs")
        peers = ", ".join(
            f"{name} {count / seconds:,.0f} ({seconds / ours:.2f} times)" for name, seconds in times.items()
        )
        yield f"{count:,} {kind}, files a second", f"{count / ours:,.0f}", peers


def one_large_file(work, rounds):
    digest, rng, to = hashlib.sha1(), random.Random(0), work / "to"
    with (common.fresh(work / "large") / "file").open("wb") as file:
        for _ in range(200):
            digest.update(chunk := rng.randbytes(10**7))
            file.write(chunk)
    commands = {
        "stream": [sys.executable, "-c", STREAM, "{}/file"],
        "cp": ["cp", "{}/file", to],
        "first": [sys.executable, "-c", FIRST, "{}/file"],
    }
    stream, cp, first = medians(commands, work / "large", to, rounds).values()
    yield "Reading 2 GB", f"{stream:.1f} s", f"`cp` {cp:.1f} s ({cp / stream:.2f} times)"
    yield "Its first 4 kB, start-up included", f"{first:.2f} s", ""
    seconds, out = run([*commands["stream"], "checked"], work / "large", to, error_ppm=50_000)
    assert out.split()[0] == digest.hexdigest()
    yield "2 GB with 5% of round trips failing", f"{seconds:.1f} s, right, in {out.split()[1]} MB", ""


def main():
    parts = {"many": many_files, "large": one_large_file}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--rounds", type=int, default=6)
    arguments = parser.parse_args()
    with common.workspace() as work:
        rows = (row for part in arguments.parts for row in parts[part](work, arguments.rounds))
        common.print_table(["", "steadyfs", "Beside it"], rows)


if __name__ == "__main__":
    main()
