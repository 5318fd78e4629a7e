"""Data, mounts and tables for the benchmarks."""

import compileall
import contextlib
import io
import multiprocessing
import os
import random
import shutil
import sys
import tempfile
from pathlib import Path

from PIL import Image

import steadyfs
from tests.rigs import fuse_mount

multiprocessing.set_start_method("fork", force=True)  # or starting workers would be most of a short epoch

Mount = fuse_mount.FaultyMount
#: Size in pixels and JPEG quality, which give about 100 kB and 5 kB.
KINDS = {"photos": ((500, 375), 93), "thumbnails": ((64, 128), 94)}


def jpeg(kind, rng):
    """Noise at several scales, which compresses and decodes about like a photograph."""
    (width, height), quality = KINDS[kind]
    image = None
    for scale, weight in ((32, 1), (6, 0.35), (2, 0.22), (1, 0.12)):
        size = (width // scale + 1, height // scale + 1)
        layer = Image.frombytes("RGB", size, rng.randbytes(size[0] * size[1] * 3)).resize((width, height))
        image = layer if image is None else Image.blend(image, layer, weight)
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality)
    return buffer.getvalue()


def make_images(folder, kind, count):
    """`count` files in 16 class folders. 64 pictures take turns; a trailer makes each file's bytes its own."""
    rng = random.Random(0)
    pictures = [jpeg(kind, rng) for _ in range(64)]
    names = [f"class{number % 16:02d}/{number:07d}.jpg" for number in range(count)]
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(pictures[number % 64] + name.encode())
    os.sync()
    return names


@contextlib.contextmanager
def workspace():
    if reason := fuse_mount.unavailable():
        sys.exit(f"The benchmarks need FUSE: {reason}")
    compileall.compile_dir(Path(steadyfs.__file__).parent, quiet=1)  # as installing it does
    with tempfile.TemporaryDirectory(prefix="steadyfs-bench-", dir="/var/tmp") as folder:
        yield Path(folder)


def fresh(folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def fresh_cache(folder, **settings):
    """Default settings, but for the cache's place and a floor on free space that a full disk would trip."""
    defaults = {"revalidate": "always", "cache_max_size": "100GB", "cache_min_free": 0}
    steadyfs.configure(cache_dir=fresh(folder), **{**defaults, **settings})


def print_table(header, rows):
    print("\n| " + " | ".join(header) + " |\n|" + "---|" * len(header))
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
