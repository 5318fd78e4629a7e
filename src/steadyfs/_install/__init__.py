"""Putting code that cannot be edited on the read path."""

import os

from .._base import handover
from .._base.errors import ConfigError
from .._base.text import is_url, printable
from .._read import process
from .._read.routes import AnyPath
from .patches import Patches

_patches: Patches | None = None


def install(*roots: AnyPath) -> None:
    """Below `roots`, send Python's own ways of reading files and folders through steadyfs, here and in workers.

    Without `roots`, they are the folders that the settings name under `mounts`. A second call adds to the first.
    """
    handover.values["roots"] = list(dict.fromkeys([*handover.values.get("roots", []), *checked_roots(*roots)]))
    handover.values["resume"] = resume  # unpickling this makes a spawned worker import the module
    resume()


def uninstall() -> None:
    """Restore everything that `install` replaced."""
    handover.values.pop("roots", None)
    resume()


def checked_roots(*roots: AnyPath) -> list[str]:
    names = [os.fsdecode(root) for root in roots]
    for name in names:
        if is_url(name) or not name:
            raise ConfigError(f"A root must be a folder, not '{printable(name)}'. For URLs, use steadyfs.open.")
    configured = [prefix for prefix in process.current().settings.mounts if not is_url(prefix)]
    if not names and not configured:
        raise ConfigError('There are no roots: name the data folders, or list them in the config as [mounts."/data"].')
    return [os.path.abspath(os.path.expanduser(name)) for name in names] or configured


def resume() -> None:
    global _patches
    if _patches is not None:
        _patches.undo()
    _patches = Patches(handover.values["roots"]) if "roots" in handover.values else None


handover.on_arrival.append(resume)
