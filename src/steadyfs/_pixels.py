"""Pillow's pixels, kept. Only its decoder is skipped, so what it reads from the file's header and end is as ever."""

import functools
import io
from collections.abc import Callable
from typing import Any

import PIL
from PIL import Image, ImageFile, features

from ._cache.writer import Add
from ._read.routing import Target
from ._runtime import current_runtime
from ._source.backend import WHOLE_LIMIT

_DECODER = "steadyfs"
_CODECS = {"JPEG": "jpeg", "MPO": "jpeg", "PNG": "zip"}
_ENDINGS = (b"\xff\xd9", b"IEND\xaeB`\x82")


class _FromKept(ImageFile.PyDecoder):
    _pulls_fd = True

    def decode(self, buffer: Any) -> tuple[int, int]:
        self.set_as_raw(self.args[0])
        return -1, 0


@functools.cache
def decoder_versions() -> str:
    libraries = ("jpg", "libjpeg_turbo", "jpg_2000", "zlib", "libtiff", "webp", "avif")
    known = {*features.codecs, *features.features, *features.modules}
    return " ".join([PIL.__version__, *(features.version(name) or "-" for name in libraries if name in known)])


def load(image: Any, target: Target, decode: Callable[[Any], Any]) -> Any:
    """In place of `decode(image)`, which is the plugin's `load`."""
    return _load(image, target, decode)[0]


def keep_pixels_of(target: Target) -> Add | bool | None:
    """Their place in the writer's queue, or True if there is nothing to do."""
    with Image.open(io.BytesIO(current_runtime().files.read_all(target))) as image:
        return _load(image, target, type(image).load)[1]


def _load(image: Any, target: Target, decode: Callable[[Any], Any]) -> tuple[Any, Add | bool | None]:
    file = _whole_file(image) if _can_be_kept(image) else None
    if file is None or may_be_truncated(file):
        return decode(image), True
    files = current_runtime().files
    recipe = f"pillow {decoder_versions()} {image.mode} {ImageFile.LOAD_TRUNCATED_IMAGES:d}"
    if (pixels := files.pixels.find(target, recipe, file)) is not None:
        Image.register_decoder(_DECODER, _FromKept)
        image.tile = [image.tile[0]._replace(codec_name=_DECODER, args=(pixels,))]
        return decode(image), True
    loaded = decode(image)
    return loaded, None if files.is_secret(target) else files.pixels.keep(target, recipe, file, image.tobytes())


def may_be_truncated(file: bytes) -> bool:
    """And yet be let through."""
    return bool(ImageFile.LOAD_TRUNCATED_IMAGES) and not file.endswith(_ENDINGS)


def _can_be_kept(image: Any) -> bool:
    if len(image.tile) != 1 or image.tile[0].codec_name != _CODECS.get(image.format) or image.fp is None:
        return False
    is_still = image.format != "PNG" or not image.is_animated
    return is_still and not image.tell() and image.tile[0].extents in (None, (0, 0, *image.size))


def _whole_file(image: Any) -> bytes | None:
    file = image.fp
    if isinstance(file, io.BytesIO):
        return file.getvalue()
    file.seek(0)
    data: bytes = file.read(WHOLE_LIMIT + 1)
    return data if len(data) <= WHOLE_LIMIT else None
