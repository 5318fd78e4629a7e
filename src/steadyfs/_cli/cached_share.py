"""How much of a path is in the cache, as a dry run of prewarm finds it."""

import time
from typing import Any

import click

from .. import _prewarm
from .._base.text import redact, span
from .._base.threads import Detached
from .._prewarm.report import Report
from .._runtime import current_runtime
from . import output
from .output import counted

_FIRST_NOTE_AFTER = 3.0
_NOTE_EVERY = 30.0


def measure(path: str) -> dict[str, Any]:
    """On a thread of its own, which is left behind if the source is down."""
    shown = redact(path)
    so_far = Report()

    def note_progress(report: Report) -> None:
        nonlocal so_far
        so_far = report

    counting = Detached(lambda: _prewarm.prewarm(path, dry_run=True, progress=note_progress))
    began = time.monotonic()
    note_after = _FIRST_NOTE_AFTER
    while not counting.wait(0.05):
        if down := [source.label for source in current_runtime().sources.all() if source.health.is_down]:
            return {"path": shown, "error": f"{down[0]} is not answering"}
        if (seconds := time.monotonic() - began) >= note_after:
            note_after = seconds + _NOTE_EVERY
            output.note(f"Still counting {shown}: {counted(so_far.done, 'file')} after {span(round(seconds))}")
    try:
        report = counting.result()
    except FileNotFoundError:
        raise click.UsageError(f"no file matched: {shown}") from None
    return {
        "path": shown,
        "files": report.already_cached + report.fetched,
        "cached_files": report.already_cached,
        "bytes": report.total_bytes,
        "cached_bytes": report.cached_bytes,
        "not_cacheable": report.not_cacheable,
        "failed": report.failed,
        "failures": report.failures,
    }


def is_complete(found: dict[str, Any]) -> bool:
    return "error" not in found and not found["failed"]


def show(found: dict[str, Any]) -> None:
    output.say(found["path"])
    if "error" in found:
        output.say(f"  Not counted: {found['error']}")
        return
    if found["files"]:
        files = f"{found['cached_files']:,} of {counted(found['files'], 'file')}"
        size = f"{output.size(found['cached_bytes'])} of {output.size(found['bytes'])}"
        share = f" ({100 * found['cached_bytes'] // found['bytes']}%)" if found["bytes"] else ""
        output.say(f"  Cached: {files}, {size}{share}")
    if found["not_cacheable"]:
        why = "on a local disk or a mount that decrypts, or use_cache is false"
        output.say(f"  Never cached: {counted(found['not_cacheable'], 'file')} ({why})")
    if found["failed"]:
        path, why = next(iter(found["failures"].items()))
        output.say(f"  Not counted: {found['failed']:,}, such as {why if path in why else f'{path}: {why}'}")
