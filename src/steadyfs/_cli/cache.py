"""`steadyfs verify` and `steadyfs clear`."""

import dataclasses
import glob
import os
from collections.abc import Callable

import click

from .._base.text import is_url, redact
from .._cache import migration, upkeep
from .._cache.cache import open_store
from .._cache.store import Store
from .._read.routing import absolute, is_below, unwrap
from .._read.walk import glob_matcher
from .._runtime import current_runtime
from . import exit_status, output
from .output import counted


def existing_store() -> Store | None:
    runtime = current_runtime()
    folder = runtime.cache.folder
    if not (folder and (os.path.isdir(folder) or os.path.isdir(migration.old_folder(folder)))):
        return None
    try:
        return open_store(folder, runtime.location.settings, runtime.guard, runtime.clock)
    except TimeoutError as error:
        raise TimeoutError(error.errno, "The cache's disk is not answering", folder) from None


@click.command(epilog="\b\nExample:\n  steadyfs verify --json\n\nExit status: 0 sound, 1 damaged entries were dropped.")
@output.json_option
def verify(as_json: bool) -> int:
    """Check every entry of the cache, and drop bad ones and leftovers."""
    runtime = current_runtime()
    store = existing_store()
    found = upkeep.Findings()
    if store:
        found = upkeep.verify(store)
        found.leftovers += runtime.temp_files.sweep() + store.trees.sweep(runtime.job)
    if as_json:
        output.say_json({"cache_folder": runtime.cache.folder, **dataclasses.asdict(found)})
    else:
        output.say(f"Cache: {runtime.cache.folder}")
        output.say(f"Sound: {counted(found.entries, 'entry', 'entries')} ({output.size(found.bytes)})")
        damaged = counted(found.damaged, "damaged entry", "damaged entries")
        output.say(f"Dropped: {damaged}, {counted(found.leftovers, 'leftover')}")
    return exit_status.FAILED if found.damaged else exit_status.OK


@click.command(epilog="\b\nExamples:\n  steadyfs clear\n  steadyfs clear /data/old-set s3://bucket/prefix")
@click.argument("paths", nargs=-1)
@output.json_option
def clear(paths: tuple[str, ...], as_json: bool) -> None:
    """Remove the cached copies of all files, or of those below PATHS, which may be globs. Running jobs go on."""
    runtime = current_runtime()
    store = existing_store()
    if "" in paths:
        raise click.UsageError("an empty path; to clear everything, give none")
    matches = _matcher(paths) if paths else None
    removed = upkeep.Findings()
    if store:
        removed = upkeep.clear(store, matches)
        runtime.temp_files.sweep()
        store.trees.sweep(runtime.job)
        store.recount_copies()
    if as_json:
        output.say_json({"cache_folder": runtime.cache.folder, "entries": removed.entries, "bytes": removed.bytes})
    else:
        entries = counted(removed.entries, "entry", "entries")
        output.say(f"Removed {entries} ({output.size(removed.bytes)}) from {runtime.cache.folder}")


def _matcher(paths: tuple[str, ...]) -> Callable[[str], bool]:
    """For the names of the entries that are below one of `paths`, or match one as a glob."""
    tops = {form for path in paths for form in _forms(_entry_name(path))}
    patterns = [glob_matcher(top.replace(os.sep, "/")) for top in tops if glob.has_magic(top)]

    def matches(path: str) -> bool:
        if any(is_below(path, top) for top in tops):
            return True
        return any(pattern(path.replace(os.sep, "/")) for pattern in patterns)

    return lambda name: any(map(matches, _forms(name)))


def _entry_name(path: str) -> str:
    path = unwrap(path)
    if is_url(path):
        return redact(path).removesuffix("/")
    return current_runtime().table.resolve(absolute(path)).path


def _forms(path: str) -> set[str]:
    """On a mount, `..` stays in an entry's name, since the name before it may be a symlink's."""
    return {path} if is_url(path) else {path, os.path.normcase(os.path.normpath(path))}
