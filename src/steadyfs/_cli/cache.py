"""`steadyfs verify` and `steadyfs clear`."""

import dataclasses
import glob
import os

import click

from .._base.text import is_url, redact
from .._cache import upkeep
from .._cache.store import Store
from .._prewarm.select import glob_matcher
from .._read import process
from .._read.routes import absolute, is_below, unwrap
from . import output
from .output import counted


def existing_store() -> Store | None:
    owner = process.current()
    folder = owner.cache.folder
    return Store(folder, owner.cache_settings) if folder and os.path.isdir(folder) else None


@click.command(epilog="\b\nExample:\n  steadyfs verify --json\n\nExit status: 0 sound, 1 damaged entries were dropped.")
@output.json_option
def verify(as_json: bool) -> int:
    """Check every entry of the cache, and drop bad ones and leftovers."""
    owner, store = process.current(), existing_store()
    found = upkeep.verify(store) if store else upkeep.Findings()
    found.leftovers += owner.loans.sweep() if store else 0
    if as_json:
        output.say_json({"cache_folder": owner.cache.folder, **dataclasses.asdict(found)})
    else:
        output.say(f"Cache: {owner.cache.folder}")
        output.say(f"Sound: {counted(found.entries, 'entry', 'entries')} ({output.size(found.bytes)})")
        damaged = counted(found.damaged, "damaged entry", "damaged entries")
        output.say(f"Dropped: {damaged}, {counted(found.leftovers, 'leftover')}")
    return output.FAILED if found.damaged else output.OK


@click.command(epilog="\b\nExamples:\n  steadyfs clear\n  steadyfs clear /data/old-set s3://bucket/prefix")
@click.argument("paths", nargs=-1)
@output.json_option
def clear(paths: tuple[str, ...], as_json: bool) -> None:
    """Remove the cached copies of all files, or of those below PATHS, which may be globs. Running jobs go on."""
    owner, store = process.current(), existing_store()
    if "" in paths:
        raise click.UsageError("an empty path; to clear everything, give none")
    names = [unwrap(path) for path in paths]
    tops = [
        redact(name).removesuffix("/") if is_url(name) else owner.table.resolve(absolute(name)).path for name in names
    ]
    tops = list({form for top in tops for form in _forms(top)})
    patterns = [glob_matcher(top.replace(os.sep, "/")) for top in tops if glob.has_magic(top)]

    def matches(name: str) -> bool:
        return any(
            any(is_below(path, top) for top in tops) or any(pattern(path.replace(os.sep, "/")) for pattern in patterns)
            for path in _forms(name)
        )

    removed = upkeep.Findings()
    if store:
        removed = upkeep.clear(store, matches if tops else None)
        owner.loans.sweep()
    if as_json:
        output.say_json({"cache_folder": owner.cache.folder, "entries": removed.entries, "bytes": removed.bytes})
    else:
        entries = counted(removed.entries, "entry", "entries")
        output.say(f"Removed {entries} ({output.size(removed.bytes)}) from {owner.cache.folder}")


def _forms(path: str) -> set[str]:
    """On a mount, `..` stays in an entry's name, since the name before it may be a symlink's."""
    return {path} if is_url(path) else {path, os.path.normcase(os.path.normpath(path))}
