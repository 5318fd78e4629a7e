"""Train from NFS and remote mounts without I/O errors, hangs or waiting."""

import importlib
import os
import sys

TYPE_CHECKING = False  # typing takes 5 ms to import


def _is_run_command() -> bool:
    """Whether this process is `steadyfs run`, and is not itself under one."""
    if sys.argv[1:2] != ["run"] or len(sys.orig_argv) < len(sys.argv) or "STEADYFS_ROOTS" in os.environ:
        return False
    program = sys.orig_argv[-len(sys.argv)]  # the script, or the module after -m
    return os.path.basename(program) in ("steadyfs", "steadyfs.exe")


# A program needs these from the start: its workers must inherit its job, and a finaliser may be the first to read.
if TYPE_CHECKING or not _is_run_command():
    from ._base.errors import ConfigError, CorruptImageError, SourceUnavailableError
    from ._files import configure, open, prefetch, read_bytes, stats
    from ._paths import cached_path, local_path

if TYPE_CHECKING:
    from . import torch as torch
    from ._filesystem import filesystem
    from ._image import open_image
    from ._install import install, uninstall
    from ._prewarm import prewarm
    from ._scaled import load_image

__all__ = [
    "ConfigError",
    "CorruptImageError",
    "SourceUnavailableError",
    "cached_path",
    "configure",
    "filesystem",
    "install",
    "load_image",
    "local_path",
    "open",
    "open_image",
    "prefetch",
    "prewarm",
    "read_bytes",
    "stats",
    "uninstall",
]

# These need torch, fsspec or Pillow, which the commands and many readers can do without.
_ON_FIRST_USE = {
    "filesystem": "_filesystem",
    "install": "_install",
    "load_image": "_scaled",
    "open_image": "_image",
    "prewarm": "_prewarm",
    "uninstall": "_install",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "torch":
            return importlib.import_module(".torch", __name__)
        if name not in _ON_FIRST_USE:
            raise AttributeError(f"module 'steadyfs' has no attribute {name!r}")
        found = globals()[name] = getattr(importlib.import_module(f".{_ON_FIRST_USE[name]}", __name__), name)
        return found

    def __dir__() -> list[str]:
        return __all__
