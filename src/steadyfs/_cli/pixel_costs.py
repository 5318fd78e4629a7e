"""What keeping pixels would cost and gain, from a sample of images."""

import contextlib
import io
import os
import sys
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .._base.system import pread
from .._cache.temp_files import Need
from .._read.routing import Target
from .._runtime import current_runtime
from . import output

_MOST_IMAGES = 16
_MEASURE_FOR = 1.5
_SUFFIXES = (".jpg", ".jpeg", ".png")


class Costs(NamedTuple):
    """In all, for that many images."""

    images: int = 0
    file_bytes: int = 0
    pixel_bytes: int = 0
    decode_seconds: float = 0
    load_seconds: float = 0  # from the cache's disk

    def described(self, room: int | None) -> str:
        decode, load = (f"{1000 * seconds / self.images:.2f} ms" for seconds in self[3:])
        each = self.pixel_bytes // self.images
        fit = f", so {room // (each + self.file_bytes // self.images):,} would fit" if room else ""
        return (
            f"keep_pixels: an image takes {decode} to decode, and would take {load} to read from the cache's disk. "
            f"It needs {output.size(each)} more, {self.pixel_bytes / self.file_bytes:.1f} times its file{fit}. "
            f"This is from {output.counted(self.images, 'image')}."
        )


def measure(targets: Iterable[Target]) -> Iterator[Costs]:
    """The sums so far, after each image."""
    sums = Costs()
    began = time.monotonic()
    for target in targets:
        if sums.images == _MOST_IMAGES or time.monotonic() - began > _MEASURE_FOR:
            return
        if target.display.lower().endswith(_SUFFIXES) and not current_runtime().files.is_secret(target):
            with contextlib.suppress(Exception):  # it is no image after all
                sums = Costs(*map(sum, zip(sums, _costs_of(target), strict=True)))  # type: ignore[arg-type]
                yield sums


def _costs_of(target: Target) -> Costs:
    from PIL import Image

    runtime = current_runtime()
    data = runtime.files.read_all(target)
    image = Image.open(io.BytesIO(data))
    began = time.perf_counter()
    image.load()
    decode_seconds = time.perf_counter() - began
    pixels = image.tobytes()
    with runtime.temp_files.unnamed(lambda: [pixels], Need(len(pixels))) as file:
        os.fsync(file.fileno())
        if sys.platform == "linux":  # so that it comes from the disk
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        began = time.perf_counter()
        Image.frombytes(image.mode, image.size, pread(file.fileno(), len(pixels), 0))
        return Costs(1, len(data), len(pixels), decode_seconds, time.perf_counter() - began)
