"""Epochs with kept pixels, as multiples of the speed of `Image.open` from the local disk."""

import argparse
import io
import os
import random
import warnings
from functools import partial

import torch
from PIL import Image

import steadyfs

from . import common
from .epochs import Images, epoch, medians

OPTIONS = {"batch_size": 64, "num_workers": 2}


def enlarged(folder, count, size, suffix):
    rng = random.Random(0)
    photos = [Image.open(io.BytesIO(common.jpeg("photos", rng))) for _ in range(4)]
    names = [f"{number}{suffix}" for number in range(count)]
    common.fresh(folder)
    for number, name in enumerate(names):
        if number < len(photos):
            photos[number].resize(size).save(folder / name, quality=90)
        else:
            (folder / name).write_bytes((folder / names[number % len(photos)]).read_bytes())
    os.sync()
    return names


def resized(path):
    """The same result as `load_image(path, size=512)`, but for the draft."""
    image = Image.open(path).convert("RGB")
    return image.resize((round(image.width * 512 / image.height), 512), Image.Resampling.BICUBIC)


def one_round(folder, names, scratch, plain_opener, opener):
    """The first and a later epoch, and the first as a share of one that keeps no pixels. Each starts after a sync."""

    def ours(keep_pixels, count):
        common.fresh_cache(scratch, keep_pixels=keep_pixels)
        dataset = Images(mount.path, names, "photos", opener)
        return [os.sync() or epoch(dataset, **OPTIONS) for _ in range(count)]

    local = epoch(Images(folder, names, "photos", plain_opener), **OPTIONS)
    with common.Mount(folder, latency_us=2000) as mount:
        steadyfs.install(mount.path)
        (without,), (first, later) = ours(False, 1), ours(True, 2)
        steadyfs.uninstall()
    return local / first, local / later, without / first


def unedited(path):
    return Image.open(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["photos", "png", "large"])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore")
    torch.set_num_threads(1)
    with common.workspace() as work:
        cases = {
            "photos": (lambda: common.make_images(work / "photos", "photos", 2048), unedited, unedited),
            "png": (lambda: enlarged(work / "png", 768, (1024, 512), ".png"), unedited, unedited),
            "large": (
                lambda: enlarged(work / "large", 256, (4000, 3000), ".jpg"),
                resized,
                partial(steadyfs.load_image, size=512),
            ),
        }
        print("| | First epoch | Later epoch | First, against one without |\n|---|---|---|---|")
        for name in arguments.names:
            make, *openers = cases[name]
            shares = medians(partial(one_round, work / name, make(), work / "cache", *openers), arguments.rounds)
            print(f"| {name} | {' | '.join(f'{share:.2f}' for share in shares)} |", flush=True)


if __name__ == "__main__":
    main()
