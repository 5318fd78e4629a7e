"""`steadyfs prewarm`."""

import contextlib
import dataclasses
import itertools
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import click

from .. import _prewarm
from .._base.text import redact, span
from .._cache.location import ends_with_job
from .._files import open as open_file
from .._prewarm.cells import excerpt
from .._prewarm.lists import ListOptions, PathList
from .._prewarm.report import Report
from .._prewarm.share import Share
from .._read.routing import spelled_in_full
from .._runtime import current_runtime
from . import exit_status, output
from .output import counted, say

_EXAMPLES = """\b
Examples:
  steadyfs prewarm /data/imagenet/train
  steadyfs prewarm '/data/coco/*2017' --include '*.jpg' --rate 200MB
  steadyfs prewarm s3://bucket/images --check-images
  steadyfs prewarm --from-file train.csv --column path --root /data/images
  steadyfs prewarm --from-file instances_train2017.json --column file_name --root /data/coco/train2017
  steadyfs prewarm --from-file trainval.txt --suffix .jpg --root /data/VOC2012/JPEGImages
  find /data -newer stamp -type f -print0 | steadyfs prewarm --from-file -

Exit status: 0 complete, 1 some files failed or did not fit, 2 wrong usage or nothing matched.
"""
_Several = tuple[str, ...]
_FAILURES_SHOWN = 20
_LONGEST_PATH_SHOWN = 300
_FIRST_LOG_AFTER = 5.0
_LOG_EVERY = 30.0
_NOT_UTF8 = re.compile("[\udc80-\udcff]")


@click.command(epilog=_EXAMPLES)
@click.argument("paths", nargs=-1)
@click.option(
    "--from-file",
    "lists",
    metavar="LIST",
    multiple=True,
    help="Read paths from a list, a table, JSON or parquet, gzipped or not; - is standard input.",
)
@click.option(
    "--root", "roots", metavar="FOLDER", multiple=True, help="The folder or URL that the list's relative names are in."
)
@click.option(
    "--column", "columns", metavar="NAME|N", multiple=True, help="The column or key of the paths, by name or from 1."
)
@click.option(
    "--suffix", "suffixes", metavar="TEXT", multiple=True, help="Add this to the list's bare ids, as in .jpg."
)
@click.option(
    "--share", metavar="NODE/NODES|slurm", help="Only the list's rows that this node owns in DistributedSampler."
)
@click.option("--include", metavar="PATTERN", multiple=True, help="Only files whose name or path ends like this.")
@click.option("--exclude", metavar="PATTERN", multiple=True, help="Leave these out.")
@click.option("--jobs", type=click.IntRange(min=1), help="The most files at once. max_open holds too.")
@click.option("--rate", metavar="SIZE", help="The most bytes a second, such as 50MB.")
@click.option("--dry-run", is_flag=True, help="Only count what would be fetched.")
@click.option("--check-images", is_flag=True, help="Also decode each image, and list the corrupt ones.")
@click.option("--keep-pixels", is_flag=True, help="Also keep each image as Pillow decodes it.")
@click.option("--size", type=click.IntRange(min=1), help="With that, keep only what load_image gives at this size.")
@output.json_option
def prewarm(
    paths: _Several,
    lists: _Several,
    roots: _Several,
    columns: _Several,
    suffixes: _Several,
    as_json: bool,
    **options: Any,
) -> int:
    """Fill the cache with folders, files, globs or URLs."""
    _check_usage(paths, lists, roots, columns, suffixes)
    if options["size"] and not options["keep_pixels"]:
        raise click.UsageError("--size goes with --keep-pixels")
    share = Share.parse(given) if (given := options.pop("share")) is not None else None
    if share and (paths or len(lists) != 1):
        raise click.UsageError(
            "--share goes with one --from-file, whose rows are in the data set's order, and no paths"
        )
    root = roots[0] if roots else None
    with contextlib.ExitStack() as stack:
        readers = []
        for name, column, suffix in itertools.product(lists, columns or [None], suffixes or [""]):
            listing = sys.stdin.buffer if name == "-" else stack.enter_context(open_file(name))
            how = ListOptions(root=root, column=column, suffix=suffix, one_path_a_row=share is not None)
            readers.append(PathList(name, how, output.note).read(listing))
        options["files"] = itertools.chain(*(map(share.of, readers) if share else readers))
        progress = stack.enter_context(_bar()) if sys.stderr.isatty() else _log()
        try:
            report = _prewarm.prewarm(paths, root=root, progress=progress, **options)
        except FileNotFoundError as error:
            hint = _hint(error.filename, lists, root, options["include"] or options["exclude"])
            which = f": {excerpt(error.filename, _LONGEST_PATH_SHOWN)}" if error.filename else ""
            raise click.UsageError(f"no file matched{which}{hint}") from None
        except KeyboardInterrupt:
            output.note("Stopped. Run it again to fetch the rest.")
            return exit_status.INTERRUPTED
    if lists and any(map(_NOT_UTF8.search, report.failures)):
        output.note(f"{' or '.join(lists)} has names that are not UTF-8. If a spreadsheet saved it, choose CSV UTF-8.")
    temporary = bool(report.cache_folder and ends_with_job(report.cache_folder))
    if as_json:
        output.say_json({**dataclasses.asdict(report), "complete": report.complete, "ends_with_job": temporary})
    else:
        _summarise(report, temporary, options["dry_run"])
        if options["keep_pixels"] and not current_runtime().settings.may_keep_pixels():
            say("To use the pixels, set keep_pixels = true, or give --keep-pixels to steadyfs run.")
    return exit_status.OK if report.complete else exit_status.FAILED


def _check_usage(paths: _Several, lists: _Several, roots: _Several, columns: _Several, suffixes: _Several) -> None:
    if not paths and not lists:
        raise click.UsageError("name what to fetch, or give --from-file; see steadyfs prewarm --help")
    if (roots or columns or suffixes) and not lists:
        raise click.UsageError("--root, --column and --suffix go with --from-file")
    if len(roots) > 1:
        raise click.UsageError("give one --root; for lists with different roots, run it once for each")
    if lists.count("-") * max(len(columns), 1) * max(len(suffixes), 1) > 1:
        raise click.UsageError(
            "standard input can be read only once; for several columns or suffixes, save it to a file"
        )


def _hint(missing: str | None, lists: _Several, root: str | None, patterns: object) -> str:
    if not missing:
        return "; each --include or --exclude takes one pattern, such as '*.jpg'" if patterns else ""
    if not lists:
        return ""
    if not root:
        return "; are the list's names relative to a --root?"
    if not missing.startswith(redact(spelled_in_full(root))):
        return "; that name is absolute, and is not under --root either"
    return "" if os.path.splitext(missing)[1] else "; if the list holds bare ids, give a --suffix such as .jpg"


def _summarise(report: Report, temporary: bool, dry_run: bool) -> None:
    say(f"Cache: {report.cache_folder or 'none, as no local disk was found'}")
    if temporary:
        say("This folder ends with the job, so prewarm within the job that trains.")
    pace = "" if dry_run else f" in {span(report.seconds)}, {_pace(report)}"
    verb = "Would fetch" if dry_run else "Fetched"
    say(f"{verb}: {counted(report.fetched, 'file')} ({output.size(report.fetched_bytes)}){pace}")
    say(f"Already there: {report.already_cached:,}")
    if report.not_cacheable:
        say(f"Not cached: {report.not_cacheable:,} (on a local disk or a mount that decrypts, or use_cache is false)")
    advice = " (see steadyfs status for the room, and steadyfs doctor for the disk)" if report.did_not_fit else ""
    say(f"Did not fit: {report.did_not_fit:,}{advice}")
    _list_failures(report)


def _list_failures(report: Report) -> None:
    shown = list(report.failures.items())
    if report.corrupt:
        say(f"Failed: {report.failed:,} ({report.corrupt:,} corrupt)")
    else:
        say(f"Failed: {report.failed:,}")
        shown = shown[:_FAILURES_SHOWN]
    for path, why in shown:
        say(f"  {why}" if path in why else f"  {path}: {why}")
    if report.failed > len(shown):
        say(f"  and {report.failed - len(shown):,} more; --json lists up to 10,000")


def _pace(report: Report) -> str:
    seconds = max(report.seconds, 1e-3)
    return f"{counted(report.done / seconds, 'file')}/s, {output.size(report.fetched_bytes / seconds)}/s"


def _log() -> Callable[[Report], None]:
    due = _FIRST_LOG_AFTER

    def log(report: Report) -> None:
        nonlocal due
        if report.seconds >= due:
            due = report.seconds + _LOG_EVERY
            output.note(f"{report.done:,} of {counted(report.matched, 'file')}, {_pace(report)}, {_time_left(report)}")

    return log


def _time_left(report: Report) -> str:
    if not report.listed:
        return "still listing"
    if not report.done:
        return "waiting"
    seconds = (report.matched - report.done) * report.seconds / report.done
    return f"{span(seconds)} left"


@contextlib.contextmanager
def _bar() -> Iterator[Callable[[Report], None]]:
    from rich import progress
    from rich.console import Console

    columns = progress.BarColumn(), progress.MofNCompleteColumn(), "{task.description}", progress.TimeRemainingColumn()
    with progress.Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4) as bar:
        task = bar.add_task("listing", total=None)
        yield lambda report: bar.update(task, completed=report.done, total=report.matched, description=_pace(report))
