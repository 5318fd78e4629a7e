"""Decoding an image into the cache, on one of the source's threads. Pillow's decoders need no GIL."""

from .._cache.writer import Add
from .._read.items import Item, Result
from .._read.routing import Target
from .._runtime import current_runtime
from .._source.attempt import Attempt
from .._source.source import Source


class PixelsItem(Item[bytes]):
    """Its result has no bytes."""

    is_heavy = True

    def __init__(self, target: Target, size: int | None) -> None:
        self.target = target
        self._size = size

    def fetch(self, source: Source, attempt: Attempt) -> Result[bytes]:
        from .._pixels import keep_pixels_of
        from .._scaled import load_image, load_scaled

        current_runtime().files.pixels.evicts_now = True
        try:
            write = load_scaled(self.target, "RGB", self._size)[1] if self._size else keep_pixels_of(self.target)
        except Exception:
            load_image(self.target.path)  # which raises the error that explains it
            raise
        return Result(b"", is_hit=write is True, write=write if isinstance(write, Add) else bool(write))
