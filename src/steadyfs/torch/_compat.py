"""All use of torch's private API, and the check that it is as expected.

This module must import whatever has become of that API, so nothing private is touched before `is_supported`.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch.utils import data

from .._runtime import current_runtime

#: What is called or overridden, below torch.utils.data, with its parameters.
_METHODS = {
    "DataLoader._get_iterator": ["self"],
    "DataLoader.check_worker_number_rationality": ["self"],
    "dataloader._BaseDataLoaderIter.__init__": ["self", "loader"],
    "dataloader._BaseDataLoaderIter._reset": ["self", "loader", "first_iter"],
    "dataloader._BaseDataLoaderIter._next_data": ["self"],
    "dataloader._SingleProcessDataLoaderIter.__init__": ["self", "loader"],
    "dataloader._SingleProcessDataLoaderIter._next_data": ["self"],
    "dataloader._MultiProcessingDataLoaderIter.__init__": ["self", "loader"],
    "dataloader._MultiProcessingDataLoaderIter._reset": ["self", "loader", "first_iter"],
    "dataloader._MultiProcessingDataLoaderIter._next_data": ["self"],
}
_PROPERTIES = ["DataLoader._index_sampler", "DataLoader._auto_collation"]
_WORKER_INFO = "_utils.worker.WorkerInfo"
# One warning serves all of a job's loaders, so it names skip_corrupt even if the first does not use that.
_FALLBACK = (
    "torch {version} has changed a private API that the loader needs (torch.utils.data.{name}), so torch's own "
    "iterator is used. The loader reads nothing ahead, and paths= and skip_corrupt= have no effect: a corrupt sample "
    "raises its error. Upgrade steadyfs, or use an earlier torch."
)


def is_supported() -> bool:
    """Whether the rest of this module may be used. If not, the job is warned, once."""
    name = _first_change()
    if name is not None:
        current_runtime().job.warn("torch's private API", _FALLBACK.format(version=torch.__version__, name=name))
    return name is None


@functools.cache
def _first_change() -> str | None:
    for name, parameters in _METHODS.items():
        if not takes(_find(name), parameters):
            return name
    for name in _PROPERTIES:
        if not inspect.isdatadescriptor(_find(name)):
            return name
    if not _can_set_dataset(_find(_WORKER_INFO)):
        return _WORKER_INFO
    return None


def _find(name: str) -> Any:
    found: Any = data
    for part in name.split("."):
        found = getattr(found, part, None)
        if found is None:
            break
    return found


def takes(function: Any, expected: list[str]) -> bool:
    try:
        parameters = inspect.signature(function).parameters
    except TypeError, ValueError:
        return False
    # A profiler's wrapper hides the signature, and is no reason to stop reading ahead.
    is_wrapper = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters.values())
    return is_wrapper or list(parameters) == expected


def _can_set_dataset(worker_info_class: Any) -> bool:
    try:
        set_worker_dataset(object.__new__(worker_info_class), None)
    except TypeError, AttributeError:
        return False
    return True


def set_worker_dataset(worker_info: Any, dataset: Any) -> None:
    object.__setattr__(worker_info, "dataset", dataset)  # it is frozen


def index_sampler(loader: Any) -> Any:
    """What a loader draws from: its batch sampler, or its sampler if it does not batch."""
    return loader._index_sampler


def is_batched(loader: Any) -> bool:
    return bool(loader._auto_collation)


class LoaderBase[T](data.DataLoader[T]):
    """A DataLoader that gets its iterators from `_new_iterator`, if this torch is supported."""

    def _new_iterator(self) -> Any:
        raise NotImplementedError

    def __iter__(self) -> Any:
        is_supported()  # for the warning: a torch without _get_iterator never calls the method below
        return super().__iter__()

    def _get_iterator(self, *args: Any, **kwargs: Any) -> Any:
        if is_supported():
            return self._new_iterator()
        return super()._get_iterator(*args, **kwargs)


class LoaderView:
    """A loader as torch's iterator is to see it. An attribute that is set here hides the loader's own."""

    collate_fn: Callable[[Any], Any]
    worker_init_fn: Callable[[int], None]
    multiprocessing_context: Any

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def index_directly(self, dataset: Any, sampler: Any) -> None:
        """Have torch call `dataset[item]` once for each item of `sampler`."""
        self.dataset = dataset
        self._index_sampler = sampler
        self._auto_collation = False


class IteratorHooks(Protocol):
    def start_epoch(self) -> None: ...

    def next_batch(self, from_torch: Callable[[], Any]) -> Any: ...


def new_iterator(view: LoaderView, hooks: IteratorHooks) -> Any:
    """The iterator that torch would make for this loader, with hooks."""
    in_process, in_workers = _iterator_classes()
    if not view.num_workers:
        return in_process(view, hooks)
    view.check_worker_number_rationality()
    return in_workers(view, hooks)


@functools.cache
def _iterator_classes() -> tuple[type[Any], type[Any]]:
    class Hooked(data.dataloader._BaseDataLoaderIter):
        def __init__(self, view: Any, hooks: IteratorHooks) -> None:
            self._steadyfs_hooks = hooks
            super().__init__(view)

        def _reset(self, loader: Any, first_iter: bool = False) -> None:
            self._steadyfs_hooks.start_epoch()
            super()._reset(loader, first_iter)

        def _next_data(self) -> Any:
            return self._steadyfs_hooks.next_batch(super()._next_data)

    class InProcessIterator(Hooked, data.dataloader._SingleProcessDataLoaderIter):
        pass

    class WorkersIterator(Hooked, data.dataloader._MultiProcessingDataLoaderIter):
        pass

    return InProcessIterator, WorkersIterator
