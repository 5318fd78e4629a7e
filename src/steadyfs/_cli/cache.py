"""`steadyfs verify` and `steadyfs clear`."""

import dataclasses
import glob
import os
from fnmatch import fnmatch

import click

from .._base.text import is_url, redact
from .._cache import upkeep
from .._cache.store import Store
from .._read import process
from .._read.routes import absolute, is_below, unwrap
from . import output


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
        output.say(f"Sound: {found.entries:,} entries ({output.size(found.bytes)})")
        output.say(f"Dropped: {found.damaged:,} damaged entries, {found.leftovers:,} leftovers")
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
    patterns = [form for top in tops if glob.has_magic(top) for form in (top, top + "/*")]

    def matches(path: str) -> bool:
        return any(is_below(path, top) for top in tops) or any(fnmatch(path, pattern) for pattern in patterns)

    removed = upkeep.Findings()
    if store:
        removed = upkeep.clear(store, matches if tops else None)
        owner.loans.sweep()
    if as_json:
        output.say_json({"cache_folder": owner.cache.folder, "entries": removed.entries, "bytes": removed.bytes})
    else:
        output.say(f"Removed {removed.entries:,} entries ({output.size(removed.bytes)}) from {owner.cache.folder}")
