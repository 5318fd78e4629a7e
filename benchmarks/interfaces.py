"""Every way in, cold and warm, at four sizes, each beside its peers. Times are for one file."""

import argparse
import contextlib
import io
import math
import os
import random
import shutil
import statistics
import time
from functools import partial

import fsspec
from PIL import Image

import steadyfs
from tests.rigs.servers import HttpServer

from . import common

#: Bytes in a file, and how many files.
SIZES = {"5 kB": (5_000, 200), "100 kB": (100_000, 200), "5 MB": (5_000_000, 12), "1 GB": (1_000_000_000, 1)}


class Bucket(HttpServer):
    """nginx, answering S3's GET and HEAD. moto would be the limit: it reads the whole object for each range."""

    @property
    def storage_options(self):
        return {"key": "any", "secret": "any", "endpoint_url": super().url().rstrip("/")}

    def url(self, name=""):
        return f"s3://bucket/{name}"

    def put(self, name, data, age=0):
        super().put(f"bucket/{name}", data, age)


def stream(opener, path):
    with opener(path, "rb") as file:
        while file.read(1 << 20):
            pass


def slurp(opener, path):
    with opener(path, "rb") as file:
        return file.read()


def borrow(path):
    with steadyfs.local_path(path):
        pass


@contextlib.contextmanager
def installed(root):
    steadyfs.install(root)
    try:
        yield
    finally:
        steadyfs.uninstall()


class Peers:
    """fsspec's caches in front of one protocol. `checked` is the one that, like steadyfs, sees changes."""

    def __init__(self, scratch, protocol="file", options=None):
        inner = {"target_protocol": protocol, "target_options": options or {}, "skip_instance_cache": True}
        self.plain = fsspec.filesystem(protocol, **options or {})
        self.checked = fsspec.filesystem("filecache", cache_storage=f"{scratch}/file", check_files=True, **inner)


def each(read):
    return lambda paths: [read(path) and None for path in paths]


def decode(opener, path):
    return Image.open(io.BytesIO(slurp(opener, path))).convert("RGB")


def mount_cases(root, scratch):
    """For each way in: ours, and the peers by name. Each takes the list of paths."""
    peers, fs = Peers(scratch), steadyfs.filesystem()
    whole = {"`open`": each(partial(slurp, open)), "filecache": each(partial(slurp, peers.checked.open))}
    streamed = {"`open`": each(partial(stream, open)), "filecache": each(partial(stream, peers.checked.open))}
    images = {
        "`Image.open`": each(lambda p: Image.open(p).convert("RGB")),
        "filecache": each(partial(decode, peers.checked.open)),
    }

    def under_install(paths):
        with installed(root):
            each(lambda path: stream(open, path))(paths)

    copies = {
        "`copyfile`": each(lambda path: shutil.copyfile(path, scratch / "copy")),
        "filecache": each(lambda path: peers.checked.open(path).close()),
    }
    return {
        "`read_bytes`": (each(steadyfs.read_bytes), whole),
        "`open`": (each(partial(stream, steadyfs.open)), streamed),
        "`open_image`": (each(lambda path: steadyfs.open_image(path).convert("RGB")), images),
        "`load_image`": (each(steadyfs.load_image), images),
        "`local_path`": (each(borrow), copies),
        "`install`": (under_install, streamed),
        "fsspec `cat`": (fs.cat, {"local": peers.plain.cat, "filecache": peers.checked.cat}),
        "fsspec `get`": (
            lambda paths: fs.get(paths, f"{scratch}/got/"),
            {"local": lambda paths: peers.plain.get(paths, f"{scratch}/")},
        ),
        "fsspec `ls`, with sizes": (
            lambda paths: fs.ls(root, True),
            {"local": lambda paths: peers.plain.ls(root, True)},
        ),
        "`prewarm`": (
            lambda paths: steadyfs.prewarm(root),
            {"`copytree`": lambda paths: shutil.copytree(root, scratch / "tree", dirs_exist_ok=True)},
        ),
    }


def server_cases(name, server, scratch):
    peers = Peers(scratch, server.url().partition(":")[0], server.storage_options)
    whole = {"fsspec": each(peers.plain.cat_file)}
    if name != "HTTP":  # there, filecache never sees a change, even with `check_files`
        whole["filecache"] = each(partial(slurp, peers.checked.open))
    return {
        f"{name}, `read_bytes`": (each(steadyfs.read_bytes), whole),
        f"{name}, fsspec `cat`": (steadyfs.filesystem().cat, {"fsspec": peers.plain.cat}),
    }


def timed(action, paths):
    began = time.perf_counter()
    action(paths)
    return (time.perf_counter() - began) / len(paths)


def spell(seconds):
    return f"{seconds:.2f} s" if seconds >= 0.5 else f"{seconds * 1000:.3g} ms"


def compare(cases, paths, scratch, rounds, wanted, spare=None, **settings):
    """`spare` is read first, so that no side is timed while it builds its client."""
    for way in filter(wanted, cases()):
        times = {}
        for _ in range(rounds):
            for who in [None, *cases()[way][1]]:
                common.fresh_cache(common.fresh(scratch) / "steady", **settings)
                ours, peers = cases()[way]
                action = peers[who] if who else ours
                if spare:
                    action([spare])
                times.setdefault(who, []).append([timed(action, paths) for _ in range(2)])
        medians = {
            who: [statistics.median(column) for column in zip(*runs, strict=True)] for who, runs in times.items()
        }
        ours, cells = medians.pop(None), []
        for state in range(2):
            best = min(medians, key=lambda who: medians[who][state])
            cells += [spell(ours[state]), f"{medians[best][state] / ours[state]:.2f} ({best})"]
        yield way, cells


def content(label, size):
    if label in ("5 kB", "100 kB"):
        return common.jpeg("thumbnails" if label == "5 kB" else "photos", random.Random(0))
    if label == "5 MB":
        side, buffer = int(math.sqrt(size / 0.9)), io.BytesIO()
        Image.frombytes("RGB", (side, side), random.Random(0).randbytes(3 * side**2)).save(buffer, "JPEG", quality=90)
        return buffer.getvalue()
    return random.Random(0).randbytes(size // 100) * 100


def measure(label, work, arguments):
    size, count = SIZES[label]
    count, served, latency_us = arguments.files or count, arguments.files or 100, arguments.latency * 1000
    data, scratch, rounds = content(label, size), work / "scratch", 1 if label == "1 GB" else arguments.rounds

    def wanted(way):
        return arguments.only in way and not (label == "1 GB" and ("image" in way or "ls" in way))

    names = [f"{number}.jpg" for number in range(count)]
    common.fresh(work / "data")
    for name in names:
        (work / "data" / name).write_bytes(data)
    time.sleep(2)  # a file that has only just changed is read with an extra round trip
    with common.Mount(work / "data", latency_us=latency_us) as mount:
        paths = [str(mount.path / name) for name in names]
        yield from compare(partial(mount_cases, str(mount.path), scratch), paths, scratch, rounds, wanted)
    for name, kind in {"HTTP": HttpServer, "S3": Bucket}.items():
        if not kind.unavailable() and (wanted(f"{name}, `read_bytes`") or wanted(f"{name}, fsspec `cat`")):
            with kind(common.fresh(work / "server")) as server:
                for file in names[:served]:
                    server.put(file, data, age=10_000)
                server.put("spare", b"spare")
                server.proxy.set(latency_us=latency_us)
                urls, options = list(map(server.url, names[:served])), server.storage_options
                cases = partial(server_cases, name, server, scratch)
                yield from compare(cases, urls, scratch, rounds, wanted, server.url("spare"), storage_options=options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=list(SIZES), help=", ".join(SIZES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--latency", type=int, default=2, help="milliseconds a round trip")
    parser.add_argument("--files", type=int, help="how many, of each size")
    parser.add_argument("--only", default="", help="the ways in whose name holds this")
    arguments = parser.parse_args()
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    with common.workspace() as work:
        for label in arguments.sizes:
            rows = ([way, *cells] for way, cells in measure(label, work, arguments))
            common.print_table([label, "Cold", "Times the best peer", "Warm", "Times the best peer"], rows)


if __name__ == "__main__":
    main()
