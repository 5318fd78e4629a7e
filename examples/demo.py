"""Train a small model for two epochs from a source that fails one call in ten: first plainly, then with steadyfs.

    python examples/demo.py [FOLDER]

FOLDER holds your own images; the folder that each is in is its class. Without it, shapes are drawn.
"""

import errno
import os
import random
import sys
import tempfile
import time
from pathlib import Path

import fsspec
import torch
from fsspec.implementations.local import LocalFileSystem
from PIL import Image, ImageDraw
from torchvision.transforms.functional import to_tensor

import steadyfs

MOST_IMAGES = 2000


class FlakyFileSystem(fsspec.AbstractFileSystem):
    """`flaky://`: the local disk as an overloaded file server would show it."""

    protocol = "flaky"

    def _round_trip(self):
        time.sleep(0.002)
        if random.SystemRandom().random() < 0.1:
            raise OSError(getattr(errno, "EREMOTEIO", errno.EIO), "Remote I/O error")

    def info(self, path, **kwargs):
        self._round_trip()
        return LocalFileSystem().info(self._strip_protocol(path))

    def _open(self, path, mode="rb", **kwargs):
        self._round_trip()
        return open(path, mode)


fsspec.register_implementation("flaky", FlakyFileSystem)  # on import, so that spawned workers have it too


def open_plainly(url):
    with FlakyFileSystem().open(url) as file:
        return Image.open(file).copy()


class Pictures(torch.utils.data.Dataset):
    def __init__(self, files, opener):
        self.classes = sorted({file.parent.name for file in files})
        self.samples = [(f"flaky://{file.as_posix()}", self.classes.index(file.parent.name)) for file in files]
        self.opener = opener

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        url, label = self.samples[index]
        return to_tensor(self.opener(url).convert("RGB").resize((32, 32))), label


def draw_shapes(folder):
    rng = random.Random(0)
    for number in range(900):
        shape = ("ellipse", "rectangle", "line")[number % 3]
        image, x, y = Image.new("RGB", (64, 64)), rng.randrange(24), rng.randrange(24)
        getattr(ImageDraw.Draw(image), shape)((x, y, x + 36, y + 36), fill=tuple(rng.choices(range(90, 256), k=3)))
        (folder / shape).mkdir(parents=True, exist_ok=True)
        image.save(folder / shape / f"{number}.png")
    return folder


def find_images(folder):
    suffixes = {".bmp", ".gif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"}
    files = sorted(
        file for file in folder.resolve().rglob("[!.]*") if file.suffix.lower() in suffixes and file.is_file()
    )
    if not files:
        sys.exit(f"There are no images in {folder}")
    return random.Random(0).sample(files, min(len(files), MOST_IMAGES))


def train(loader):
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(3, 16, 5), torch.nn.ReLU(), torch.nn.AdaptiveMaxPool2d(2), torch.nn.Flatten()
    model = torch.nn.Sequential(*layers, torch.nn.Linear(64, len(loader.dataset.classes)))
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for epoch in (1, 2):
        began, right = time.perf_counter(), 0
        for images, labels in loader:
            scores = model(images)
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(scores, labels).backward()
            optimiser.step()
            right += int((scores.argmax(1) == labels).sum())
        seconds, count = time.perf_counter() - began, len(loader.dataset)
        noun = "image" if count == 1 else "images"
        print(f"  epoch {epoch}: {count} {noun} in {seconds:.1f} s, accuracy {right / count:.0%}")


def main():
    with tempfile.TemporaryDirectory(prefix="steadyfs-demo-") as scratch:
        files = find_images(Path(sys.argv[1]).expanduser() if sys.argv[1:] else draw_shapes(Path(scratch, "shapes")))
        steadyfs.configure(cache_dir=os.path.join(scratch, "cache"), cache_min_free="100MB")
        options = {"batch_size": 32, "shuffle": True}

        print("With Image.open and torch's DataLoader:")
        try:
            train(torch.utils.data.DataLoader(Pictures(files, open_plainly), **options))
        except OSError as error:
            print(f"  died: {str(error).strip().splitlines()[-1]}")

        print("With steadyfs.open_image and steadyfs.torch.DataLoader:")
        try:
            train(
                steadyfs.torch.DataLoader(
                    Pictures(files, steadyfs.open_image), num_workers=2, skip_corrupt=20, **options
                )
            )
        except steadyfs.CorruptImageError as error:
            sys.exit(str(error).strip().splitlines()[-1])

        print("steadyfs.stats():")
        for name, value in steadyfs.stats().items():
            print(f"  {name}: {round(value, 2):,}")


if __name__ == "__main__":
    main()
