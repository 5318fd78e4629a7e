"""Reading any kind of file."""

import io
import itertools
from collections.abc import Callable, Iterable
from typing import IO, Any, BinaryIO, Literal, TextIO, cast, overload

from . import _runtime
from ._base import settings
from ._base.text import printable
from ._read.content import Content
from ._read.files import Use
from ._read.read_ahead import MOST_HINTS
from ._read.routing import AnyPath, Target, one_or_many
from ._runtime import current_runtime
from ._stream import Stream, buffer_size


def read_bytes(path: AnyPath) -> bytes:
    """The whole of a file or URL."""
    runtime = current_runtime()
    return runtime.files.read_all(runtime.router.locate(path))


@overload
def open(path: AnyPath, mode: Literal["rb", "br"] = "rb") -> BinaryIO: ...
@overload
def open(
    path: AnyPath,
    mode: Literal["r", "rt", "tr"],
    *,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
) -> TextIO: ...
def open(
    path: AnyPath,
    mode: str = "rb",
    *,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
) -> IO[Any]:
    """Open a file or URL for reading: seekable, and one version throughout. Mode "r" gives text, as `open` does."""
    if not is_read_only(mode):
        raise ValueError(f'steadyfs only reads: the mode must be "rb" or "r", not {mode!r} ({printable(path)})')
    return open_target(current_runtime().router.locate(path), Use.STREAM, Stream, mode, -1, encoding, errors, newline)


def is_read_only(mode: object) -> bool:
    return mode in ("r", "rb", "rt", "br", "tr")


def open_target(
    target: Target,
    use: Use,
    make_raw: Callable[[Content], Stream],
    mode: str,
    buffering: int = -1,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
) -> IO[Any]:
    if "b" in mode and (encoding, errors, newline) != (None, None, None):
        raise ValueError("binary mode takes no encoding, errors or newline argument")
    if "b" not in mode and buffering == 0:
        raise ValueError("can't have unbuffered text I/O")
    content = current_runtime().files.open(target, use)
    raw = content.local_file or make_raw(content)
    if buffering == 0:
        return cast(IO[bytes], raw)
    buffered = io.BufferedReader(raw, buffering if buffering > 1 else buffer_size(content))
    if "b" in mode:
        return buffered
    try:
        text = io.TextIOWrapper(buffered, encoding, errors, newline, line_buffering=buffering == 1)
    except BaseException:
        raw.close()
        raise
    text.mode = mode  # type: ignore[misc]
    return text


def prefetch(paths: AnyPath | Iterable[AnyPath]) -> None:
    """A hint that this process reads these files next, in this order. It returns at once and never fails a read."""
    runtime = current_runtime()
    runtime.files.read_ahead.hint(runtime.router.locate_all(itertools.islice(one_or_many(paths), MOST_HINTS)))


def configure(**changes: object) -> None:
    """Change settings for this process and the workers that it starts afterwards.

    The keys are those of `[defaults]`, those of `[cache]` with `cache_` in front, and `mounts`:

        configure(timeout="30s", cache_dir="/scratch", mounts={"/data/imagenet": {"revalidate": "never"}})
    """
    _runtime.configure(settings.from_arguments(changes))


def stats() -> dict[str, float]:
    """The job's counters so far, summed over this process and its workers, running or ended."""
    return current_runtime().job.totals()
