"""Kept pixels beside ultralytics' cache="disk" and MONAI's PersistentDataset, in the stacks' environment."""

import os
import random
import shutil
import warnings

import numpy
import torch
from PIL import Image

import steadyfs
from tests.support import disk_use, write

from . import common
from .interfaces import spell, timed

COUNT = 1024


def ultralytics(root, scratch, **options):
    from ultralytics.data import YOLODataset

    dataset = YOLODataset(
        f"{root}/images", imgsz=500, augment=False, data={"names": {0: "a"}, "channels": 3}, **options
    )
    return lambda index: dataset.load_image(index)[0]


def monai(root, scratch, is_persistent=False):
    vars(torch.jit).setdefault("interface", lambda kind: kind)  # MONAI 1.6 needs it to import, and torch 2.16 has none
    from monai import data, transforms

    paths = [f"{root}/images/{number:04d}.jpg" for number in range(COUNT)]
    load = transforms.LoadImage(reader="PILReader", dtype=numpy.uint8)
    return (data.PersistentDataset(paths, load, scratch) if is_persistent else data.Dataset(paths, load)).__getitem__


def measure(make, source, scratch, with_steadyfs, **options):
    """Set-up with the first pass, a later pass, the bytes that are kept, and whether a changed file is seen."""

    def one_pass(read):
        dataset = torch.utils.data.Subset(Samples(read), range(COUNT))
        return sum(1 for _ in torch.utils.data.DataLoader(dataset, None, shuffle=True, num_workers=2))

    def first_pass(_):
        reads.append(make(root, scratch, **options))
        one_pass(reads[0])

    reads = []
    before = disk_use(source)
    with common.Mount(source, latency_us=2000) as mount:
        # ultralytics keeps its arrays beside the images, and this mount is read-only.
        root = source if options.get("cache") else mount.path
        common.fresh_cache(scratch, keep_pixels=True)
        if with_steadyfs:
            steadyfs.install(root)
        first = timed(first_pass, [None])
        os.sync()
        later = timed(lambda _: one_pass(reads[0]), [None])
        kept = disk_use(scratch) + disk_use(source) - before
        Image.new("RGB", (500, 375)).save(source / "images/0000.jpg")
        is_fresh = not numpy.asarray(reads[0](0)).any()
        steadyfs.uninstall()
    return spell(first), spell(later), f"{kept / 1e6:.0f} MB", "New pixels" if is_fresh else "Old pixels"


class Samples:
    def __init__(self, read):
        self._read = read

    def __getitem__(self, index):
        return self._read(index).shape


def main():
    warnings.filterwarnings("ignore")
    torch.set_num_threads(1)
    rng = random.Random(0)
    photos = [common.jpeg("photos", rng) for _ in range(16)]
    cases = {
        'ultralytics, `cache="disk"`, all on the local disk': (ultralytics, False, {"cache": "disk"}),
        "ultralytics with `keep_pixels`": (ultralytics, True, {}),
        "MONAI, `PersistentDataset`": (monai, False, {"is_persistent": True}),
        "MONAI with `keep_pixels`": (monai, True, {}),
    }
    rows = []
    with common.workspace() as work:
        for name, (make, with_steadyfs, options) in cases.items():
            shutil.rmtree(work / "source", ignore_errors=True)
            for number in range(COUNT):
                write(work / f"source/images/{number:04d}.jpg", photos[number % len(photos)])
                write(work / f"source/labels/{number:04d}.txt", b"0 0.5 0.5 0.4 0.4\n")
            rows.append([name, *measure(make, work / "source", work / "kept", with_steadyfs, **options)])
    common.print_table(["", "Set-up and first pass", "Later pass", "Kept", "After a file changes"], rows)


if __name__ == "__main__":
    main()
