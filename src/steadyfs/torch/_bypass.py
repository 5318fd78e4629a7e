"""Noticing a data set that names files on a source, and opens them in a way that steadyfs does not see."""

import contextlib
import weakref
from typing import Any

from .._base.text import printable
from .._base.threads import try_thread
from .._read.items import FileItem
from .._read.metadata import Metadata
from .._read.routing import LOOK_UPS, Target
from .._runtime import Runtime, current_runtime
from ._infer import PathFinder, mentioned_paths

_FIRST_SAMPLES = 4
_MOST_LOOK_UPS = 16
_MOST_SECONDS = 0.5  # that the loader waits for them
_BYPASSED = (
    "{dataset} names files such as {path}, but reads none through steadyfs, so they have no retries and no cache. "
    "Name the function that opens them in `steadyfs run --reader MODULE.FUNCTION` or `install(readers=[...])`, "
    "or give it `steadyfs.cached_path(path)`."
)

_checked: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # data sets, by id


class BypassCheck:
    def __init__(self, finder: PathFinder) -> None:
        self._finder = finder
        self._samples_left = 0 if id(finder.dataset) in _checked else _FIRST_SAMPLES

    def note(self, indices: list[Any], read: list[Target]) -> None:
        """Take in what some samples have read."""
        if self._samples_left <= 0:
            return
        if any(target.route.source and target.question not in LOOK_UPS for target in read):
            self._samples_left = 0
            return
        self._samples_left -= len(indices)
        if self._samples_left <= 0:
            with contextlib.suppress(Exception):  # advice must never fail a run
                self._check(indices[-1])

    def _check(self, index: Any) -> None:
        with contextlib.suppress(TypeError):  # a plain list has no weak references
            _checked[id(self._finder.dataset)] = self._finder.dataset
        layers, keys = self._finder.layers.unwrap(index)
        paths = mentioned_paths(layers, keys)
        dataset = type(layers[-1]).__name__
        # On a thread, since a mount that hangs must not stop a loader that may have no need of it.
        if paths and (thread := try_thread(_warn_if_unread, current_runtime(), dataset, paths)):
            thread.join(_MOST_SECONDS)


def _warn_if_unread(runtime: Runtime, dataset: str, paths: list[str]) -> None:
    with contextlib.suppress(Exception):
        remote = [target for target in runtime.router.locate_all(paths) if target.route.source]
        if any(runtime.reader.hits.is_there(FileItem(target)) for target in remote):  # it was read earlier
            return
        for target in remote[:_MOST_LOOK_UPS]:
            if _is_file(runtime, target):
                runtime.job.warn("bypassed", _BYPASSED.format(dataset=dataset, path=printable(target.display)))
                return


def _is_file(runtime: Runtime, target: Target) -> bool:
    found = Metadata(runtime.reader).info_if_there(target.path)
    return found is not None and found["type"] == "file"
