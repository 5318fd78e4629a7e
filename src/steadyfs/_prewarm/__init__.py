"""Filling the cache before a job."""

import errno
import itertools
import os
from collections.abc import Callable, Iterable

from .._base import options as parse
from .._base.text import printable
from .._read.routing import AnyPath, one_or_many
from .report import Report
from .run import Run
from .select import Selection
from .worker import Options


def prewarm(
    paths: AnyPath | Iterable[AnyPath] = (),
    *,
    files: AnyPath | Iterable[AnyPath] = (),
    root: AnyPath | None = None,
    include: str | Iterable[str] = (),
    exclude: str | Iterable[str] = (),
    jobs: int | None = None,
    rate: int | str | None = None,
    dry_run: bool = False,
    check_images: bool = False,
    keep_pixels: bool = False,
    size: int | None = None,
    progress: Callable[[Report], None] | None = None,
) -> Report:
    """Fetch files into the cache. A file that fails is counted in the report; matching nothing is an error.

    Args:
        paths: Folders, files, glob patterns or URLs.
        files: Names that are taken literally, which saves a round trip for each.
        root: The folder or URL that relative names in `files` are in.
        include, exclude: Patterns for a file's name or the end of its path, such as "*.jpg".
        jobs: The most files to fetch at once. `max_open` holds too.
        rate: The most bytes a second, as a number or a size such as "50MB".
        dry_run: Only count what would be fetched.
        check_images: Also decode each image, and report the corrupt ones as failed.
        keep_pixels: Also keep each image as Pillow decodes it.
        size: With that, keep only what `load_image(path, size=size)` gives.
        progress: Called with the report so far, from another thread, several times a second.
    """
    try:
        per_second = None if rate is None else parse.size(str(rate).removesuffix("/s"))
    except ValueError as error:
        raise ValueError(f"rate {printable(repr(rate))}: {error}") from None
    if (jobs is not None and jobs < 1) or per_second == 0:
        raise ValueError("jobs and rate must be above zero")
    if size is not None and not (keep_pixels and isinstance(size, int) and size > 0):
        raise ValueError("size must be above zero, and goes with keep_pixels")
    names = map(os.fsdecode, one_or_many(paths))
    patterns = [[given] if isinstance(given, str) else list(given) for given in (include, exclude)]
    run = Run(Options(jobs, per_second, dry_run, check_images, keep_pixels, size), progress)
    selection = Selection(patterns[0], patterns[1], os.fsdecode(root or ""), run.failed)
    listed = selection.listed(map(os.fsdecode, one_or_many(files)), run.add_folder)
    run.warm(itertools.chain(selection.named(names), listed), selection.below_listed)
    report = run.report
    if report.missing == report.matched:
        raise FileNotFoundError(errno.ENOENT, "No file matched", *list(report.failures)[:1])
    return report
