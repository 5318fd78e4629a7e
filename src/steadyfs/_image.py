"""`Image.open` on the read path."""

import copyreg
import errno
import functools
import io
import os
import re
import struct
import zlib
from collections.abc import Callable
from typing import IO, Any, NamedTuple

from PIL import Image, ImageFile, UnidentifiedImageError

from . import _pixels
from ._base.errors import CorruptImageError
from ._base.system import replaced
from ._base.text import printable
from ._read.content import Content
from ._read.files import Use
from ._read.routing import PATH_TYPES, AnyPath, Target
from ._runtime import current_runtime
from ._source.backend import WHOLE_LIMIT
from ._source.faults import FileChangedError
from ._stream import Stream, buffer_size

Formats = list[str] | tuple[str, ...] | None
#: Pillow's own, and not the stand-in of `install`.
pillow_open = replaced.get("PIL.Image.open", Image.open)

# What Pillow's plugins raise for bad data. RuntimeError is the AVIF decoder's.
_DECODE_ERRORS = (
    OSError,
    SyntaxError,
    ValueError,
    EOFError,
    IndexError,
    TypeError,
    RuntimeError,
    struct.error,
    zlib.error,
)


def open_image(fp: AnyPath | IO[bytes], mode: str = "r", formats: Formats = None) -> ImageFile.ImageFile:
    """`PIL.Image.open` for a path, URL or file object. The file is fetched now, and decoded when it is needed."""
    return _open_any(fp, mode, formats, is_like_pillow=False)


def open_like_pillow(fp: AnyPath | IO[bytes], mode: str = "r", formats: Formats = None) -> ImageFile.ImageFile:
    """For `install`: a large file is fetched as it is read, and bad data raises Pillow's own error."""
    return _open_any(fp, mode, formats, is_like_pillow=True)


def _open_any(fp: AnyPath | IO[bytes], mode: str, formats: Formats, is_like_pillow: bool) -> ImageFile.ImageFile:
    if mode != "r":
        raise ValueError(f"bad mode {mode!r}")
    if formats is not None and not isinstance(formats, list | tuple):
        raise TypeError("formats must be a list or tuple")
    if not isinstance(fp, PATH_TYPES):
        raw = getattr(fp, "raw", fp)
        if not isinstance(raw, Stream):
            return _open_file_object(fp, _Origin(None, "", formats, is_like_pillow, display=_name_of(fp)))
        data = None if raw.closed else raw.content.in_memory  # with that, Pillow need not read it piecemeal
        origin = _Origin(raw.content.target, "", formats, is_like_pillow, display=repr(fp) if is_like_pillow else "")
        return _open_file_object(fp if data is None else _InMemory(data, raw.name), origin)
    target = current_runtime().router.locate(fp)
    filename = os.fspath(fp) if target.route.mount else target.display
    return _open(_Origin(target, filename, formats, is_like_pillow))


def open_target(target: Target) -> ImageFile.ImageFile:
    return _open(_Origin(target, target.display, None, is_like_pillow=False))


class _Origin(NamedTuple):
    target: Target | None  # None for somebody else's file object
    filename: str | bytes
    formats: Formats
    is_like_pillow: bool
    last_chance: bool = False
    display: str = ""

    def can_read_again(self) -> bool:
        return not self.last_chance and self.target is not None and self.target.route.source is not None

    def corrupt(self, error: Exception) -> Exception:
        reason = "cannot identify image file" if isinstance(error, UnidentifiedImageError) else str(error)
        name, advice = self.target.display if self.target else self.display, "Replace or remove the file."
        if self.formats is not None and isinstance(error, UnidentifiedImageError):
            advice = f"Only these formats were tried: {', '.join(self.formats)}."
        if re.search("MAX_TEXT|Decompressed Data Too Large", reason):
            advice = "The file may be sound: raise PngImagePlugin.MAX_TEXT_CHUNK or MAX_TEXT_MEMORY."
        if self.target and (source := self.target.route.source):
            current_runtime().reader.forget(self.target)
            advice = f"It was read from {source.label} twice. {advice}"
        explained = f"{printable(reason)}: '{printable(name)}'. {advice}"
        if not self.is_like_pillow:
            corrupt = CorruptImageError(explained)
            corrupt.__cause__ = error
            return corrupt
        if isinstance(error, UnidentifiedImageError):
            error.args = (f"{reason} {self.filename!r}" if self.filename else f"{reason} {self.display}",)
        error.add_note(f"steadyfs: {explained}")
        return error


class _InMemory(io.BytesIO):
    mode = "rb"

    def __init__(self, data: bytes, name: object) -> None:
        super().__init__(data)
        self.name = name

    def getbuffer(self) -> memoryview:
        """Pillow asks for it only for its length. A writable one would be a copy."""
        return memoryview(self.getvalue())


def _name_of(file: IO[bytes]) -> str:
    return str(getattr(file, "name", file))


def is_bad_data(error: Exception) -> bool:
    closed = isinstance(error, ValueError) and "closed" in str(error)
    return not closed and not (isinstance(error, OSError) and error.errno is not None)


def _may_hide_zeros(data: bytes | None) -> bool:
    """JPEG and PNG files end with a marker. Where decoding may not fail, a zeroed copy would stay for good."""
    if not (ImageFile.LOAD_TRUNCATED_IMAGES and data):
        return False
    return data.startswith((b"\xff\xd8", b"\x89PNG")) and data.endswith(bytes(512))


def _open(origin: _Origin) -> ImageFile.ImageFile:
    assert origin.target is not None
    runtime = current_runtime()
    if origin.last_chance:
        content = runtime.files.open_again(runtime.router.relocate(origin.target))
    else:
        content = runtime.files.open(origin.target, Use.PARTS if origin.is_like_pillow else Use.WHOLE)
    if _may_hide_zeros(content.in_memory) and origin.can_read_again():
        return _open(origin._replace(last_chance=True))
    file = _as_file(content, origin)
    try:
        image = pillow_open(file, formats=origin.formats)
    except BaseException as error:
        file.close()
        return _after_failed_open(error, origin)
    image._exclusive_fp = True
    if image.format == "JPEG" and isinstance(file, io.BytesIO):
        # Asked for all of it, BytesIO hands its bytes over uncopied. Each copy would cost fresh pages of memory.
        image.decodermaxblock = len(file.getvalue())
    return _guard(image, origin)


def _open_file_object(file: IO[bytes], origin: _Origin) -> ImageFile.ImageFile:
    if isinstance(file, io.TextIOBase):
        return pillow_open(file)  # for its error
    if isinstance(file, io.BytesIO) and origin.can_read_again() and _may_hide_zeros(file.getvalue()):
        return _open(origin._replace(last_chance=True))
    try:
        image = pillow_open(file, formats=origin.formats)
    except BaseException as error:
        return _after_failed_open(error, origin)
    return _guard(image, origin)


def _after_failed_open(error: BaseException, origin: _Origin) -> ImageFile.ImageFile:
    if not isinstance(error, _DECODE_ERRORS) or not is_bad_data(error):
        raise error
    if origin.can_read_again():
        return _open(origin._replace(last_chance=True))
    raise origin.corrupt(error)


def _as_file(content: Content, origin: _Origin) -> IO[bytes]:
    is_on_its_way = origin.is_like_pillow and content.in_memory is None
    if content.size > WHOLE_LIMIT or is_on_its_way:
        raw = content.local_file or _WithoutDescriptor(content)
        raw.name = origin.filename
        return io.BufferedReader(raw, buffer_size(content))
    try:
        return _InMemory(content.read_all(), origin.filename)
    finally:
        content.close()


class _WithoutDescriptor(Stream):
    def fileno(self) -> int:
        """libtiff would take one if it could, and so copy the whole file to read one page."""
        raise io.UnsupportedOperation("fileno")


def _guard(image: ImageFile.ImageFile, origin: _Origin) -> ImageFile.ImageFile:
    image.filename = origin.filename
    image.__dict__["_steadyfs"] = origin, []
    image.__class__ = _guarded(type(image))
    return image


@functools.cache
def _guarded(plugin: type[ImageFile.ImageFile]) -> type[ImageFile.ImageFile]:
    """A subclass, because methods set on the image itself would make a cycle and hold its memory until a collection."""

    def draft(self: Any, *args: Any, **kwargs: Any) -> Any:
        if "_steadyfs" in self.__dict__:
            self._steadyfs[1].append((args, kwargs))
        return plugin.draft(self, *args, **kwargs)

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return copyreg._reconstructor, (plugin, object, None), self.__getstate__()  # type: ignore[attr-defined]

    def equals(self: Any, other: Any) -> bool:
        if getattr(type(other), "_plugin", type(other)) is not plugin:
            return False
        ours, theirs = ((im.mode, im.size, im.info, im.getpalette(), im.tobytes()) for im in (self, other))
        return ours == theirs

    members = {name: _recovering(getattr(plugin, name)) for name in ("load", "verify", "seek")}
    for name in ("n_frames", "is_animated"):
        if isinstance(inherited := getattr(plugin, name, None), property) and inherited.fget:
            members[name] = property(_recovering(inherited.fget), inherited.fset)
    extras = {"draft": draft, "__reduce_ex__": reduce, "__eq__": equals, "__hash__": None, "_plugin": plugin}
    return type(plugin)(plugin.__name__, (plugin,), {**members, **extras, "__module__": plugin.__module__})  # type: ignore[misc, no-any-return]


def _recovering(method: Callable[..., Any]) -> Any:
    is_load = method.__name__ == "load"

    @functools.wraps(method)
    def guarded(self: Any, *args: Any, **kwargs: Any) -> Any:
        state = self.__dict__.pop("_steadyfs", None)
        if state is None:  # called by another of these
            return method(self, *args, **kwargs)
        origin, drafts = state
        # Given a name, Pillow would open that path itself and map it.
        filename, self.filename = self.filename, ""
        try:
            while True:
                frame = self.tell()
                try:
                    if is_load and not drafts and origin.target and origin.target.route.keeps_pixels:
                        return _pixels.load(self, origin.target, method)
                    return method(self, *args, **kwargs)
                except _DECODE_ERRORS as error:
                    past_the_end = isinstance(error, EOFError) and method.__name__ == "seek"
                    misused = isinstance(error, RuntimeError) and "directly after open" in str(error)
                    if past_the_end or misused or not is_bad_data(error):
                        raise
                    if not origin.can_read_again():
                        raise origin.corrupt(error)  # noqa: B904
                    origin = origin._replace(last_chance=True)
                    _start_over(self, origin, drafts, frame)
        finally:
            self.filename = filename
            self.__dict__["_steadyfs"] = origin, drafts

    return guarded


def _start_over(image: Any, origin: _Origin, drafts: list[Any], frame: int) -> None:
    """Make `image` the same view of a fresh copy of its file."""
    fresh: Any = _open(origin)
    for args, kwargs in drafts:
        fresh.draft(*args, **kwargs)
    if frame != fresh.tell():
        fresh.seek(frame)
    if type(fresh) is not type(image) or fresh.size != image.size:  # the caller has seen the old header
        raise FileChangedError(errno.ESTALE, "The file changed since it was opened", origin.filename or origin.display)
    del fresh._steadyfs
    fresh.filename = ""
    image.__dict__ = fresh.__dict__
