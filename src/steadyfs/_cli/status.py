"""`steadyfs status`."""

import shutil
import sys
import time
from collections import defaultdict
from typing import Any

import click

from .._base import mount_stats
from .._base.text import span
from .._runtime import current_runtime
from .._source import limiter
from . import output
from .cache import existing_store

_EXAMPLES = "\b\nExamples:\n  steadyfs status --watch\n  steadyfs status --json"


@click.command(epilog=_EXAMPLES)
@click.option("--watch", is_flag=True, help="Repeat every second. With --json, print a line each time.")
@output.json_option
def status(watch: bool, as_json: bool) -> None:
    """Show the cache, and each mount that this user's running jobs read."""
    while True:
        report = {"cache": cache_report(), "mounts": _mounts()}
        if as_json:
            output.say_json(report, indent=None if watch else 2)
        else:
            if watch:
                _start_screen()
            _show(report)
        if not watch:
            return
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
    return report | {"max_size": store.max_size, "min_free": store.min_free, "room": room}


def _mounts() -> list[dict[str, Any]]:
    job = current_runtime().job
    by_mount = defaultdict(list)
    for name in job.running():
        for mount, found in job.mounts_of(name).items():
            by_mount[mount].append(found)
    reports = []
    for mount, group in by_mount.items():
        totals = mount_stats.add_up(group)
        down_since = min(filter(None, (found.health.down_since for found in group)), default=0)
        reads = totals["hits"] + totals["misses"]
        reports.append(
            {
                "mount": group[0].label,
                "health": "down" if down_since else "up",
                "down_seconds": time.monotonic() - down_since if down_since else 0,
                "jobs": len(group),
                "hit_rate": totals["hits"] / reads if reads else None,
                "open_files": limiter.open_files(job.limiter_file(mount, limiter.SIZE)),
                **totals,
            }
        )
    return sorted(reports, key=lambda report: str(report["mount"]))


def _show(report: dict[str, Any]) -> None:
    cache = report["cache"]
    output.say(f"Cache: {cache['folder'] or 'none, as no local disk was found'}")
    if "room" in cache:
        size, most, room, floor = (output.size(cache[key]) for key in ("size", "max_size", "room", "min_free"))
        output.say(f"  {size} used of max_size {most}; room for {room} more, keeping min_free {floor}")
        if cache["large_files_size"]:
            output.say(f"  {output.size(cache['large_files_size'])} of that is in shared copies of large files")
    else:
        output.say("  empty")
    if not report["mounts"]:
        output.say("No running job has read from a mount.")
        return
    rows = [_row(mount) for mount in report["mounts"]]
    titles = list(rows[0])
    output.say()
    output.say_table([titles, *(list(row.values()) for row in rows)])


def _row(mount: dict[str, Any]) -> dict[str, str]:
    return {
        "Mount": mount["mount"],
        "Health": f"DOWN for {span(mount['down_seconds'])}" if mount["down_seconds"] else "up",
        "Jobs": str(mount["jobs"]),
        "Reads": f"{mount['hits'] + mount['misses']:,}",
        "Hit rate": "-" if mount["hit_rate"] is None else f"{mount['hit_rate']:.0%}",
        "Fetched": output.size(mount["bytes_from_source"]),
        "Retries": f"{mount['retries']:,}",
        "Timeouts": f"{mount['timeouts']:,}",
        "Open": f"{mount['open_files']:,}",
        "Waited": span(mount["wait_seconds"]),
    }
