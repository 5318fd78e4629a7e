"""Large files: mappings, small random reads, header scans and whole reads, each beside plain Python or a peer."""

import os
import random
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import fsspec
from PIL import Image

import steadyfs

from . import common
from .interfaces import installed, slurp, spell, stream, timed

ROUNDS = 3
MAP = """
import sys, numpy, steadyfs
steadyfs.install(sys.argv[1])
numpy.memmap(sys.argv[2], "u1", "r")[:: 1 << 20].sum()
"""


def make_file(path, size):
    block = random.Random(0).randbytes(1 << 24)
    with path.open("wb") as file:
        for start in range(0, size, len(block)):
            file.write(block[: size - start])
    os.sync()


def seconds(action, *arguments):
    return timed(lambda _: action(*arguments), [None])


def measured(mount, action, *arguments):
    """Seconds, and megabytes from the mount."""
    mount.reset_counters()
    return seconds(action, *arguments), mount.counters()["bytes_read"] / 1e6


def row(name, ours, theirs, peer="plainly"):
    """Each is a list of (seconds, megabytes)."""
    (our_time, our_size), (their_time, their_size) = (
        map(statistics.median, zip(*one, strict=True)) for one in (ours, theirs)
    )
    print(f"| {name} | {spell(our_time)}, {our_size:.1f} MB | {spell(their_time)}, {their_size:.1f} MB {peer}", end="")
    print(f" | {their_time / our_time:.2f} |", flush=True)


def rows(mount, source, scratch):
    def read():
        with open(mount.path / "rows", "rb") as file:
            for offset in offsets:
                file.seek(offset)
                file.read(4000)

    make_file(source / "rows", 400_000_000)
    offsets = random.Random(0).sample(range(0, 400_000_000, 4000), 500)
    plain, cold, warm = [], [], []
    for _ in range(ROUNDS):
        plain.append(measured(mount, read))
        common.fresh_cache(scratch / "cache", cache_max_size="100MB")
        with installed(mount.path):
            cold.append(measured(mount, read))
            warm.append(measured(mount, read))
    row("500 random 4 kB rows, cold", cold, plain)
    row("The same, warm", warm, plain)


def headers(mount, source, scratch):
    def scan():
        return [Image.open(mount.path / f"{number}.png").size for number in range(40)]

    Image.frombytes("RGB", (1780, 1780), random.Random(0).randbytes(1780 * 1780 * 3)).save(source / "0.png")
    for number in range(1, 40):
        shutil.copy(source / "0.png", source / f"{number}.png")
    os.sync()
    plain, cold = [], []
    for _ in range(ROUNDS):
        plain.append(measured(mount, scan))
        common.fresh_cache(scratch / "cache")
        with installed(mount.path):
            cold.append(measured(mount, scan))
    row("The sizes of 40 PNGs of 9.5 MB, cold", cold, plain)


def mappings(mount, source, scratch):
    def in_four_processes():
        environment = {**os.environ, "STEADYFS_CACHE_DIR": str(scratch / "cache"), "STEADYFS_CACHE_MIN_FREE": "0"}
        children = [subprocess.Popen([sys.executable, "-c", MAP, mount.path, path], env=environment) for _ in range(4)]
        assert [child.wait() for child in children] == [0] * 4

    import numpy

    make_file(source / "tokens", 2 << 30)
    path = mount.path / "tokens"
    common.fresh_cache(scratch / "cache")
    took, moved = measured(mount, in_four_processes)
    on_disk = sum(file.stat().st_blocks * 512 for file in (scratch / "cache").rglob("*")) / 1e6
    print(f"| Four processes map 2 GiB, cold | {spell(took)}, {moved:.1f} MB; {on_disk:.1f} MB of disk | | |")
    with installed(mount.path):
        print(f"| A warm mapping of it | {spell(seconds(numpy.memmap, path, 'u1', 'r'))} | | |")
    print(f"| A warm `cached_path` | {spell(seconds(steadyfs.cached_path, path))} | | |", flush=True)
    common.fresh_cache(scratch / "cache")
    cold = measured(mount, stream, steadyfs.open, path)
    common.fresh_cache(scratch / "cache")
    row("Reading 2 GiB, cold", [cold], [measured(mount, subprocess.check_call, ["cp", path, scratch / "cp"])], "`cp`")


def warm(mount, source, scratch):
    make_file(source / "large", 10**9)
    path = mount.path / "large"
    common.fresh_cache(scratch / "cache")
    peer = fsspec.filesystem("filecache", target_protocol="file", cache_storage=f"{scratch}/peer", check_files=True)
    ways = {
        "`open`, 1 MiB at a time": (lambda: stream(steadyfs.open, path), lambda: stream(peer.open, path)),
        "`read_bytes`": (lambda: steadyfs.read_bytes(path), lambda: slurp(peer.open, path)),
    }
    for name, sides in ways.items():
        rounds = [[measured(mount, side) for side in sides] for _ in range(8)]
        row(f"1 GB warm, {name}", *zip(*rounds[1:], strict=True), "filecache")


def main(names):
    print("| | steadyfs | Beside | Times as fast |\n|---|---|---|---|")
    for case in (rows, headers, mappings, warm):
        if not names or case.__name__ in names:
            with common.workspace() as scratch:
                source = common.fresh(scratch / "source")
                with common.Mount(source, latency_us=2000) as mount:
                    case(mount, source, Path(scratch))


if __name__ == "__main__":
    main(sys.argv[1:])
