"""What steadyfs itself costs: a hit, a local image, an open outside the roots, and the import."""

import operator
import random
import statistics
import subprocess
import sys
import time
from functools import partial

import diskcache
import fsspec
from PIL import Image

import steadyfs

from . import common
from .interfaces import slurp


def side_by_side(readers, paths, rounds=15):
    """Microseconds for each path: the median of interleaved rounds, after one that fills the caches."""
    times = {name: [] for name in readers}
    for _ in range(rounds + 1):
        for name, read in readers.items():
            began = time.perf_counter()
            for path in paths:
                read(path)
            times[name].append((time.perf_counter() - began) / len(paths) * 1e6)
    return {name: statistics.median(runs[1:]) for name, runs in times.items()}


def hits(work, kind, names):
    common.fresh_cache(work / "steady", revalidate="never")
    simple = fsspec.filesystem("simplecache", target_protocol="file", cache_storage=str(common.fresh(work / "simple")))
    with common.Mount(work / kind) as mount, diskcache.Cache(common.fresh(work / "disk")) as disk:
        paths = [str(mount.path / name) for name in random.Random(0).sample(names, len(names))]
        for path in paths:
            disk[path] = slurp(open, path)
        readers = {"steadyfs": steadyfs.read_bytes, "diskcache": disk.get, "simplecache": partial(slurp, simple.open)}
        times = side_by_side(readers, paths)
    ours = times.pop("steadyfs")
    return [
        f"An unchecked hit, {kind}",
        f"{ours:.1f} µs",
        ", ".join(f"{name} {t:.1f} µs ({t / ours:.2f} times)" for name, t in times.items()),
    ]


def local_images(paths):
    """The median of short paired rounds. Where the pixels happen to lie in the heap moves either side by up to 5%, and
    stays so for a whole run, so each round first shifts the heap by a random amount."""
    rng, times = random.Random(0), {steadyfs.open_image: [], Image.open: []}
    for _ in range(400):
        ballast, some = [bytearray(rng.randrange(100_000)) for _ in range(rng.randrange(40))], rng.sample(paths, 10)
        for opener in rng.sample(list(times), 2):
            began = time.perf_counter()
            for path in some:
                opener(path).convert("RGB")
            times[opener].append((time.perf_counter() - began) / len(some) * 1e6)
        del ballast
    ours, pillow = times.values()
    share = statistics.median(map(operator.truediv, ours, pillow, strict=False)) - 1
    return ["A local photo, opened and converted", f"{share:+.1%}", f"Pillow {statistics.median(pillow):.0f} µs"]


def outside_the_roots(work, paths):
    plain = open
    steadyfs.install(work / "elsewhere")
    times = side_by_side(
        {"ours": lambda path: open(path, "rb").close(), "plain": lambda path: plain(path, "rb").close()}, paths
    )
    steadyfs.uninstall()
    return [
        "`open` outside the roots, after `install`",
        f"{times['ours']:.1f} µs",
        f"without it {times['plain']:.1f} µs",
    ]


def importing():
    def run(modules):
        return lambda _: subprocess.run([sys.executable, "-c", f"import fsspec, PIL.Image{modules}"], check=True)

    times = side_by_side({"with": run(", steadyfs; steadyfs.open_image"), "without": run("")}, [None])
    return [
        "Python importing fsspec, Pillow and steadyfs",
        f"{times['with'] / 1000:.0f} ms",
        f"without it {times['without'] / 1000:.0f} ms",
    ]


def main():
    with common.workspace() as work:
        names = {kind: common.make_images(work / kind, kind, 2000) for kind in common.KINDS}
        photos = [str(work / "photos" / name) for name in names["photos"]]
        rows = [hits(work, kind, names[kind]) for kind in names]
        rows += [local_images(photos), outside_the_roots(work, photos), importing()]
        common.print_table(["", "steadyfs", "Beside it"], rows)


if __name__ == "__main__":
    main()
