"""`load_image`, which may also scale an image down, and keep only that."""

import contextlib
import io
import marshal
import numbers
from typing import IO, Any

from PIL import Image, ImageFile

from . import _pixels
from ._cache.writer import Add
from ._image import open_image, open_target
from ._read.pixels import SCALED, Original
from ._read.routing import PATH_TYPES, AnyPath, Target
from ._runtime import current_runtime

_FILTER = Image.Resampling.BICUBIC
_LENGTH = 4  # bytes, of the description that comes before the pixels


def load_image(path: AnyPath | IO[bytes], mode: str | None = "RGB", size: int | None = None) -> Image.Image:
    """The decoded image, converted to `mode` unless that is None. Fits `ImageFolder(root, loader=...)`.

    With `size`, its shorter side is scaled down to at most that, with the bicubic filter.
    """
    if size is None:
        return _in_mode(open_image(path), mode)
    size = _checked(size)
    target = current_runtime().router.locate(path) if isinstance(path, PATH_TYPES) else None
    if target is None or not target.route.keeps_pixels:
        return _scaled(open_image(path), mode, size)
    return load_scaled(target, mode, size)[0]


def _checked(size: Any) -> int:
    if isinstance(size, bool) or not isinstance(size, numbers.Integral) or size < 1:
        raise ValueError(f"size is the most pixels on an image's shorter side, such as 256, not {size!r}")
    return int(size)


def load_scaled(file: Target, mode: str | None, size: int) -> tuple[Image.Image, Add | bool | None]:
    """And its place in the writer's queue, or True if it was kept already."""
    files = current_runtime().files
    recipe = f"{_pixels.decoder_versions()} {mode} {size} {ImageFile.LOAD_TRUNCATED_IMAGES:d}"
    target = file.asking(SCALED + recipe)
    result = files.scaled(target)
    original = result.value
    if not isinstance(original, Original):
        return _unpack(original), True
    if original.data is not None and result.version:
        data, version, may_keep = original.data, result.version, True
    else:
        with contextlib.closing(files.open(file)) as content:
            data, version = content.read_all(), content.version
            may_keep = not (content.is_bypassed or files.is_secret(file))
    image = None
    if may_keep and not _pixels.may_be_truncated(data):
        with contextlib.suppress(Exception):
            image = _scaled(Image.open(io.BytesIO(data)), mode, size)
    if image is None:  # this reads it once more, and explains the error
        return _scaled(open_target(file), mode, size), None
    return image, files.pixels.keep_scaled(target, version, original._replace(data=data), _pack(image))


def _in_mode(image: Image.Image, mode: str | None) -> Image.Image:
    image.load()
    # Converting to the same mode would only copy the pixels.
    return image if mode is None else image._new(image.im) if image.mode == mode else image.convert(mode)


def _scaled(opened: Image.Image, mode: str | None, size: int) -> Image.Image:
    with opened:
        ratio = min(size / min(opened.size), 1)
        width, height = (max(round(side * ratio), 1) for side in opened.size)
        drafted = opened.draft(None, (width, height))
        image = _in_mode(opened, mode).resize((width, height), _FILTER, drafted[1] if drafted else None)
    image.info = {key: value for key, value in image.info.items() if _is_plain(key) and _is_plain(value)}
    return image


def _is_plain(value: Any) -> bool:
    """Whether it comes back from the cache as it is."""
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return type(value) in (str, bytes, int, float)


def _pack(image: Image.Image) -> bytes:
    palette = (image.getpalette(None), image.palette.mode) if image.palette else None
    description = marshal.dumps((image.mode, image.size, image.info, palette))
    return b"".join([len(description).to_bytes(_LENGTH), description, image.tobytes()])


def _unpack(packed: memoryview) -> Image.Image:
    end = _LENGTH + int.from_bytes(packed[:_LENGTH])
    mode, size, info, palette = marshal.loads(packed[_LENGTH:end])
    image = Image.frombytes(mode, size, packed[end:])
    if palette:
        image.putpalette(*palette)
    image.info = info
    return image
