"""`steadyfs doctor`."""

import contextlib
import dataclasses
import errno
import itertools
import math
import os
import shutil
import statistics
import time
from collections.abc import Iterator
from typing import Any

import click

from .._base.errors import SourceUnavailableError
from .._base.options import CacheSettings, Policy
from .._base.settings import Table
from .._base.system import descriptor_limit
from .._base.text import is_url, redact, span
from .._base.threads import start_thread
from .._cache.location import ends_with_job
from .._prewarm import select
from .._read.metadata import Metadata, ProbeItem
from .._read.routing import Target, absolute, spelled_in_full, unwrap
from .._runtime import current_runtime
from .._source.faults import failure
from .._stream import as_raw_file
from . import exit_status, output, pixel_costs
from .output import say
from .status import cache_report

_EXAMPLES = """\b
Examples:
  steadyfs doctor /data/imagenet
  steadyfs doctor s3://bucket/images --json

Exit status: 0 the path can be read, 1 it cannot.
"""
_SILENCE = 5.0  # seconds after which the source counts as not answering
_MEASURE_FOR = 1.5
Report = dict[str, Any]


@click.command(epilog=_EXAMPLES)
@click.argument("path", default=".")
@output.json_option
def doctor(path: str, as_json: bool) -> int:
    """Explain how PATH is read, measure it, and give advice."""
    runtime, path = current_runtime(), unwrap(path)
    report: Report = {"path": redact(path), "config_file": runtime.settings.file}
    if is_url(path):
        report["mount"] = {"type": path.partition(":")[0], "remote": True}
        table = runtime.router.table_for(redact(path))
    else:
        resolved, mount, _ = runtime.table.resolve(absolute(path))
        report["mount"] = {"point": mount.point, "type": mount.kind, "source": redact(mount.source)}
        report["mount"] |= {"options": mount.options, "remote": mount.remote}
        report["mount"] |= {"anonymous": mount.anonymous, "decrypts": mount.decrypts}
        table = runtime.router.table_for(resolved, os.path.abspath(path))
    report["settings"] = _settings(Policy(), table) | _settings(CacheSettings(), runtime.settings.cache, "cache.")
    report["mounts_in_config"] = [redact(prefix) for prefix in runtime.settings.mounts]
    report["source"] = _measured(path)
    report["cache"] = _cache_disk()
    memory = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else None
    report["limits"] = {"descriptors": descriptor_limit(), "shared_memory_free": memory}
    report["advice"] = list(_advice(report))
    output.say_json(report) if as_json else _show(report)
    return exit_status.FAILED if "error" in report["source"] else exit_status.OK


def _settings(defaults: Policy | CacheSettings, table: Table, prefix: str = "") -> Report:
    found = {key: table.get(key, (value, "default")) for key, value in dataclasses.asdict(defaults).items()}
    return {prefix + key: {"value": _spelled(key, value), "from": origin} for key, (value, origin) in found.items()}


def _spelled(key: str, value: Any) -> str:
    if value is None:
        return "automatic"
    if key == "storage_options":
        return ", ".join(f"{name} = ***" for name in value) or "none"
    if key == "retry_also":
        return ", ".join(errno.errorcode.get(code, str(code)) for code in sorted(value)) or "none"
    if key in ("timeout", "give_up_after", "revalidate"):
        return span(value) if value else "always"
    if key in ("max_size", "min_free"):
        return f"{value * 100:g}%" if isinstance(value, float) else output.size(value)
    return str(value).lower() if isinstance(value, bool) else str(value)


def _measured(path: str) -> Report:
    """On a thread of its own, which is left behind if the source goes silent."""
    found: Report = {}
    steps = [time.monotonic()]

    def measure() -> None:
        try:
            for step in _measure(path):
                found.update(step)
                steps.append(time.monotonic())
        except (OSError, ValueError, ImportError) as error:
            found.update(error=str(error), silent=isinstance(error, SourceUnavailableError))

    thread = start_thread(measure)
    while thread.is_alive() and time.monotonic() - steps[-1] < _SILENCE:
        thread.join(0.05)
    result = found | ({"error": f"no answer within {span(_SILENCE)}", "silent": True} if thread.is_alive() else {})
    if retries := current_runtime().job.totals()["retries"]:
        source = current_runtime().router.locate(path).route.source
        result |= {"retries": retries, "last_errno": source.health.last_errno if source else errno.EIO}
    return result


def _measure(path: str) -> Iterator[Report]:
    runtime = current_runtime()
    metadata = Metadata(runtime.reader)
    target = metadata.locate(path)
    is_folder = metadata.info(path)["type"] == "directory"
    yield {}
    if target.route.source:
        trips: list[float] = []
        began = time.monotonic()
        while len(trips) < 20 and time.monotonic() - began < _MEASURE_FOR:
            start = time.monotonic()
            with contextlib.suppress(FileNotFoundError, PermissionError):
                metadata.ask(ProbeItem(target))
            trips.append(time.monotonic() - start)
            yield {"latency_ms": statistics.median(trips) * 1000}
    began = time.monotonic()

    def enter(folder: str, depth: int) -> bool:
        return next(entered) < 4 * depth and time.monotonic() - began < _MEASURE_FOR

    entered = itertools.count()
    files = select.files_below(spelled_in_full(path), lambda *_: None, enter) if is_folder else [path]
    count = total = 0
    seconds = 0.0
    names = []
    for file in itertools.islice(files, 200):
        names.append(file)
        with contextlib.suppress(PermissionError, FileNotFoundError):
            start = time.monotonic()
            with as_raw_file(runtime.files.open(_uncached(metadata.locate(file)))) as raw:
                while seconds < _MEASURE_FOR and (chunk := raw.read(4 << 20)):
                    total, seconds, start = total + len(chunk), seconds + time.monotonic() - start, time.monotonic()
                    yield {
                        "files_read": count + 1,
                        "files_per_second": (count + 1) / seconds,
                        "bytes_per_second": total / seconds,
                    }
            count += 1
        if seconds >= _MEASURE_FOR:
            break
    for found in pixel_costs.measure(_uncached(metadata.locate(name)) for name in names):
        yield {"pixels": found._asdict()}


def _uncached(target: Target) -> Target:
    return dataclasses.replace(target, route=dataclasses.replace(target.route, cached=False))


def _cache_disk() -> Report:
    runtime = current_runtime()
    if (folder := runtime.cache.folder) is None:
        return {"folder": None, "suitable": False, "problem": runtime.location.problem}
    path, mount, _ = runtime.table.resolve(folder)
    report: Report = {"folder": folder, "type": mount.kind, "ends_with_job": ends_with_job(folder)}
    report["passed_over"] = runtime.location.problem
    while not os.path.exists(path):
        path = os.path.dirname(path)
    disk, floor = shutil.disk_usage(path), runtime.location.settings.min_free
    with contextlib.suppress(OSError):
        report |= cache_report()
    problems = {
        "its disk is not answering": runtime.cache.is_stalled,
        "it is in memory, which it takes from the job": mount.in_memory,
        "it cannot be written": not os.path.isdir(path) or not os.access(path, os.W_OK),
        "its disk has less free space than min_free": disk.free
        <= (floor if isinstance(floor, int) else floor * disk.total),
        runtime.location.settings.doubt(): True,
    }
    problem = next((text for text, found in problems.items() if found), None)
    return report | {"free": disk.free, "suitable": problem is None, "problem": problem}


def _advice(report: Report) -> Iterator[str]:
    yield from _advice_on_faults(report["mount"], report["source"])
    yield from _advice_on_settings(report)
    yield from _advice_on_the_machine(report["cache"], report["limits"])


def _advice_on_faults(mount: Report, source: Report) -> Iterator[str]:
    if source.get("last_errno") == errno.ENOTCONN and source.get("silent") and "point" in mount:
        yield "The mount is dead: its daemon has ended, or it was unmounted. Unmount it, and mount it again."
    elif source.get("silent"):
        yield "The source is not answering. Check the server and the network, and `dmesg` for the client's view."
    elif "retries" in source:
        yield "Calls to this source fail. steadyfs retries them; code that reads past it will see the errors."
    if not source.keys() & {"files_read", "error"}:
        yield "No file was found to read. If there should be some, see that the share is mounted."


def _advice_on_settings(report: Report) -> Iterator[str]:
    mount, source = report["mount"], report["source"]
    options = mount.get("options", "").split(",")
    if report["mounts_in_config"] and not any("[mounts." in found["from"] for found in report["settings"].values()):
        yield f"None of the folders under mounts holds this path: {', '.join(report['mounts_in_config'])}."
    if not mount["remote"]:
        yield "This is a local disk, so files are simply read. If it is slow, set use_cache = true for it."
    elif source.get("latency_ms", 0) > 0.3:
        yield "Reading one file at a time wastes round trips: use steadyfs.torch.DataLoader, or prewarm."
    if mount["remote"] and report["settings"]["revalidate"]["value"] == "always":
        yield 'If these files never change, set revalidate = "never" for them: a hit then costs no round trip.'
    if mount.get("decrypts") and report["settings"]["use_cache"]["value"] == "automatic":
        yield "This mount decrypts, so nothing is cached. If the cache's disk may hold its files, set use_cache = true."
    elif mount.get("anonymous") and report["settings"]["source"]["value"] == "automatic":
        setting = f'source = "a name for this data" under [mounts."{mount["point"]}"]'
        yield f"The mount table does not say what is mounted here, so a remount starts cold unless you set {setting}."
    if {"soft", "softerr"} & set(options):
        yield "A soft mount turns an outage into errors, and os.path.exists into False. `steadyfs run` covers both."
    if "noac" in options or "actimeo=0" in options:
        yield "Attribute caching is off, which adds round trips to every read. steadyfs does not need it off."


def _advice_on_the_machine(cache: Report, limits: Report) -> Iterator[str]:
    if cache.get("passed_over"):
        yield f"Another folder was passed over: {cache['passed_over']}"
    if not cache["suitable"]:
        problem = cache["problem"].removesuffix(".")
        yield f"The cache is not suitable: {problem}. Under [cache], dir should be a local SSD with room."
    if cache.get("ends_with_job"):
        yield "The cache folder ends with the job, so each job starts cold. Set dir under [cache] to keep it."
    if limits["descriptors"] < 4096:
        yield f"Only {limits['descriptors']} descriptors are allowed, and shared tensors use them up: ulimit -n 65536."
    if (limits["shared_memory_free"] or math.inf) < 1 << 30:
        yield "DataLoader workers pass batches through /dev/shm, which is small. In Docker, add --shm-size=8g."


def _show(report: Report) -> None:
    mount, source, cache, limits = (report[key] for key in ("mount", "source", "cache", "limits"))
    say(f"Path: {report['path']}")
    say("Mount: " + ", ".join(str(mount[key]) for key in ("point", "type", "source") if key in mount))
    if mount.get("options"):
        say(f"  options: {mount['options']}")
    if "latency_ms" in source:
        say(f"  latency: {source['latency_ms']:.2f} ms a round trip")
    if "files_read" in source:
        pace = f"{output.size(source['bytes_per_second'])}/s, {source['files_per_second']:,.0f} files/s"
        say(f"  throughput: {pace}, over {output.counted(source['files_read'], 'file')} read one at a time")
    if pixels := source.get("pixels"):
        say(f"  {pixel_costs.Costs(**pixels).described(cache.get('room'))}")
    if "retries" in source:
        failed = output.counted(source["retries"], "call")
        say(f"  FAULTS: {failed} failed, the last with {failure(source['last_errno'])}")
    if "error" in source:
        say(f"  PROBLEM: {source['error']}")
    say(f"Settings (config file: {report['config_file'] or 'none'})")
    output.say_table([[key, found["value"], found["from"]] for key, found in report["settings"].items()], "  ")
    say(f"Cache: {cache['folder'] or 'none'}")
    free = f", {output.size(cache['free'])} free" if "free" in cache else ""
    say(f"  suitable: {cache['type']}{free}" if cache["suitable"] else f"  NOT SUITABLE: {cache['problem']}")
    memory = (
        ""
        if limits["shared_memory_free"] is None
        else f", {output.size(limits['shared_memory_free'])} of shared memory free"
    )
    say(f"Limits: {limits['descriptors']:,} descriptors{memory}")
    say("Advice:" if report["advice"] else "Nothing to advise.")
    for line in report["advice"]:
        say(f"  - {line}")
