"""`steadyfs status`."""

import shutil
import sys
import time
from collections import defaultdict
from typing import Any

import click

from .._base import mount_stats
from .._base.history import Record
from .._base.text import span
from .._runtime import current_runtime
from .._source import limiter
from . import cached_share, exit_status, output
from .cache import existing_store

_EXAMPLES = """\b
Examples:
  steadyfs status --watch
  steadyfs status /data/imagenet/train '/data/coco/*2017' --json

Exit status: 0 complete, 1 a path could not be counted in full, 2 nothing matched.
"""


@click.command(epilog=_EXAMPLES)
@click.argument("paths", nargs=-1)
@click.option("--watch", is_flag=True, help="Repeat every second. With --json, print a line each time.")
@output.json_option
def status(paths: tuple[str, ...], watch: bool, as_json: bool) -> int:
    """Show the cache, this user's running and finished jobs, and how much of PATHS is cached."""
    if "" in paths:
        raise click.UsageError("an empty path")
    while True:
        shares = [cached_share.measure(path) for path in paths]
        finished = [_job_report(record) for record in current_runtime().job.finished()]
        report = {"cache": cache_report(), "mounts": _mounts(), "finished_jobs": finished, "paths": shares}
        if as_json:
            output.say_json(report, indent=None if watch else 2)
        else:
            if watch:
                _start_screen()
            _show(report)
        is_silent = any("error" in share for share in shares)  # counting again would pile calls onto the mount
        if not watch or is_silent:
            return exit_status.OK if all(map(cached_share.is_complete, shares)) else exit_status.FAILED
        time.sleep(1)


def _start_screen() -> None:
    if sys.stdout.isatty():
        click.clear()
    else:
        output.say(time.strftime("--- %H:%M:%S"))


def cache_report() -> dict[str, Any]:
    folder = current_runtime().cache.folder
    store = existing_store()
    if store is None:
        return {"folder": folder, "size": 0}
    size = store.size()
    above_min_free = shutil.disk_usage(store.folder).free - store.min_free
    room = max(min(store.max_size - size, above_min_free), 0)
    header = store.index.header()
    report = {"folder": folder, "size": size, "large_files_size": header.copies_size if header else 0}
    report["pixels_size"] = store.size_of_pixels()
    return report | {"max_size": store.max_size, "min_free": store.min_free, "room": room}


def _mounts() -> list[dict[str, Any]]:
    job = current_runtime().job
    by_mount = defaultdict(list)
    for name in job.running() - {job.name}:
        for mount, found in job.mounts_of(name).items():
            by_mount[mount].append(found)
    reports = []
    for mount, group in by_mount.items():
        totals = mount_stats.add_up(group)
        down_since = min(filter(None, (found.health.down_since for found in group)), default=0)
        reports.append(
            {
                "mount": group[0].label,
                "health": "down" if down_since else "up",
                "down_seconds": time.monotonic() - down_since if down_since else 0,
                "jobs": len(group),
                "hit_rate": _hit_rate(totals),
                "open_files": limiter.open_files(job.limiter_file(mount, limiter.SIZE)),
                **totals,
            }
        )
    return sorted(reports, key=lambda report: str(report["mount"]))


def _job_report(record: Record) -> dict[str, Any]:
    pid = int(record.job.partition("-")[0])
    report = {"program": record.program, "pid": pid, "started": record.started}
    return report | {"hit_rate": _hit_rate(record.totals), **record.totals}


def _hit_rate(totals: dict[str, float]) -> float | None:
    reads = totals["hits"] + totals["misses"]
    return totals["hits"] / reads if reads else None


def _show(report: dict[str, Any]) -> None:
    _show_cache(report["cache"])
    if report["mounts"]:
        _show_rows([_mount_row(mount) for mount in report["mounts"]])
    else:
        output.say("No running job has read from a mount.")
    if report["finished_jobs"]:
        _show_rows([_job_row(job) for job in report["finished_jobs"]])
    for share in report["paths"]:
        output.say()
        cached_share.show(share)


def _show_cache(cache: dict[str, Any]) -> None:
    output.say(f"Cache: {cache['folder'] or 'none, as no local disk was found'}")
    if "room" in cache:
        size, most, room, floor = (output.size(cache[key]) for key in ("size", "max_size", "room", "min_free"))
        output.say(f"  {size} used of max_size {most}; room for {room} more, keeping min_free {floor}")
        if cache["large_files_size"]:
            output.say(f"  {output.size(cache['large_files_size'])} of that is in shared copies of large files")
        if cache["pixels_size"]:
            output.say(f"  {output.size(cache['pixels_size'])} of that is kept pixels")
    else:
        output.say("  empty")


def _show_rows(rows: list[dict[str, str]]) -> None:
    titles = list(rows[0])
    output.say()
    output.say_table([titles, *(list(row.values()) for row in rows)])


def _mount_row(mount: dict[str, Any]) -> dict[str, str]:
    return {
        "Mount": mount["mount"],
        "Health": f"DOWN for {span(mount['down_seconds'])}" if mount["down_seconds"] else "up",
        "Jobs": str(mount["jobs"]),
        **_counts(mount),
        "Open": f"{mount['open_files']:,}",
        "Waited": span(mount["wait_seconds"]),
    }


def _job_row(job: dict[str, Any]) -> dict[str, str]:
    return {
        "Finished job": job["program"],
        "PID": str(job["pid"]),
        "Started": time.strftime("%b %d %H:%M:%S", time.localtime(job["started"])),
        **_counts(job),
        "Waited": span(job["wait_seconds"]),
    }


def _counts(report: dict[str, Any]) -> dict[str, str]:
    return {
        "Reads": f"{report['hits'] + report['misses']:,}",
        "Hit rate": "-" if report["hit_rate"] is None else f"{report['hit_rate']:.0%}",
        "Fetched": output.size(report["bytes_from_source"]),
        "Retries": f"{report['retries']:,}",
        "Timeouts": f"{report['timeouts']:,}",
    }
