"""Reading any kind of file."""

import contextlib
import io
import itertools
import os
from collections.abc import Iterable, Iterator
from typing import IO, Any, BinaryIO, Literal, TextIO, cast, overload
from urllib.parse import unquote

from . import _runtime
from ._base import settings
from ._base.text import printable
from ._read.read_ahead import MOST_HINTS
from ._read.routing import AnyPath, Target, one_or_many
from ._runtime import current_runtime
from ._stream import as_raw_file, is_secret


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
    return open_target(current_runtime().router.locate(path), mode, -1, encoding, errors, newline)


def is_read_only(mode: object) -> bool:
    return mode in ("r", "rb", "rt", "br", "tr")


def open_target(
    target: Target,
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
    raw = as_raw_file(current_runtime().files.open(target))
    if "b" in mode:
        return io.BufferedReader(raw) if buffering else cast(IO[bytes], raw)
    try:
        text = io.TextIOWrapper(io.BufferedReader(raw), encoding, errors, newline)
    except BaseException:
        raw.close()
        raise
    text.mode = mode  # type: ignore[misc]
    return text


@contextlib.contextmanager
def local_path(path: AnyPath) -> Iterator[str]:
    """The path of a real local file with the same name and bytes, for libraries that open files themselves.

    For a file on a mount or a URL it is a private copy, which is removed when the block ends.
    """
    runtime = current_runtime()
    target = runtime.router.locate(path)
    with contextlib.ExitStack() as stack:
        with contextlib.closing(runtime.files.open(target)) as content:
            if content.local_file:
                local = target.display
            else:
                temp_files = runtime.temp_files_in_memory() if is_secret(runtime, target) else runtime.temp_files
                local = stack.enter_context(temp_files.named(_file_name(target), content.chunks))
        yield local


def _file_name(target: Target) -> str:
    name = target.display if target.route.mount else target.display.partition("::")[0]
    name = os.path.basename(unquote(name) if target.display.startswith("http") and not target.route.mount else name)
    return name if name.strip(".") else "file"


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
