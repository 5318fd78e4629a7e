"""Paths that the user gives for an index. They are only hints, so a bad one ends no run."""

import os
from collections.abc import Callable, Iterable
from typing import Any

from .._base.text import printable
from .._read.routing import PATH_TYPES, one_or_many
from .._runtime import current_runtime


def as_function(paths: Any) -> Callable[[Any], Any] | None:
    """The loader's `paths`. A pandas column is read by position."""
    function: Callable[[Any], Any] | None = paths
    if paths is not None and not callable(paths):
        function = getattr(paths, "iloc", paths).__getitem__
    return function


def given_paths(paths_of: Callable[[Any], Any], index: Any, origin: str) -> list[str]:
    """Labels and gaps are left out. `origin` is what the user knows the function as."""
    try:
        given = paths_of(index)
        several = one_or_many(given) if isinstance(given, (*PATH_TYPES, Iterable)) else ()
        paths = [os.fsdecode(file) for file in several if isinstance(file, PATH_TYPES)]
    except Exception as error:
        given = error
        paths = []
    if not paths and given is not None and not isinstance(given, list | tuple):
        message = f"{origin} gives no path for index {index}, but {printable(repr(given))[:200]}."
        current_runtime().job.warn(origin, f"{message} Such samples may not be read ahead.")
    return paths
