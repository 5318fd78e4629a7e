"""Putting code that cannot be edited on the read path."""

import os
from collections.abc import Iterable

from .._base import inherited
from .._base.errors import ConfigError
from .._base.text import is_url, printable
from .._read.routing import AnyPath
from .._runtime import current_runtime
from .native import check_name
from .patches import Patches

_patches: Patches | None = None


def install(*roots: AnyPath, readers: Iterable[str] = ()) -> None:
    """Below `roots`, send Python's own ways of reading files and folders through steadyfs, here and in workers.

    Without `roots`, they are the folders that the settings name under `mounts`. A second call adds to the first.
    `readers` names further functions that open a path in native code, as in "open3d.io.read_point_cloud".
    """
    state = inherited.state
    names = [check_name(name) for name in ([readers] if isinstance(readers, str) else readers)]
    state.roots = list(dict.fromkeys([*(state.roots or []), *checked_roots(*roots)]))
    state.readers = [*state.readers, *names]
    state.installer = resume
    resume()


def uninstall() -> None:
    """Restore everything that `install` replaced."""
    inherited.state.roots = None
    inherited.state.readers = []
    resume()


def checked_roots(*roots: AnyPath) -> list[str]:
    names = [os.fsdecode(root) for root in roots]
    for name in names:
        if is_url(name) or not name:
            raise ConfigError(f"A root must be a folder, not '{printable(name)}'. For URLs, use steadyfs.open.")
    configured = [prefix for prefix in current_runtime().settings.mounts if not is_url(prefix)]
    if not names and not configured:
        raise ConfigError('There are no roots: name the data folders, or list them in the config as [mounts."/data"].')
    return [os.path.abspath(os.path.expanduser(name)) for name in names] or configured


def resume() -> None:
    global _patches
    if _patches is not None:
        _patches.undo()
    _patches = Patches(inherited.state.roots, inherited.state.readers) if inherited.state.roots else None


inherited.on_adoption.append(resume)
