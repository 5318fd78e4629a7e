"""Read-ahead for torchdata's StatefulDataLoader, with all use of its private API and of torch's fetcher.

Its iterator keeps the user's own sampler and data set, from which it takes its state. Only the indices are replaced,
on their way from the one to the other.
"""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.utils import data

from .._runtime import current_runtime
from ._compat import takes
from ._dataset import ReadAheadDataset
from ._forecast import Forecast
from ._requests import BatchRequest, Dealing, Requests

_FALLBACK = (
    "torchdata or torch has changed a private API that the loader needs ({reason}), so StatefulDataLoader reads "
    "nothing ahead. Upgrade steadyfs, or use an earlier torchdata."
)


class Hook(NamedTuple):
    """A method to put in the place of another."""

    owner: type
    name: str
    method: Callable[..., Any]


def hooks_for(module: Any) -> list[Hook]:
    """`module` is the one that defines StatefulDataLoader."""
    try:
        _check(module)
    except Exception as error:
        return _warning_hooks(module, str(error))
    iterator = module._StatefulBaseDataLoaderIter
    fetcher = _fetcher_class()
    return [
        Hook(fetcher, "fetch", _serving(fetcher.fetch)),
        Hook(iterator, "_next_index", _requesting(iterator._next_index)),
    ]


def _fetcher_class() -> Any:
    return importlib.import_module("torch.utils.data._utils.fetch")._MapDatasetFetcher


def _check(module: Any) -> None:
    """Raises unless what `_next_index` gives goes to torch's fetcher."""
    if not takes(module._StatefulBaseDataLoaderIter._next_index, ["self"]):
        raise TypeError("_next_index has other parameters")
    if not takes(_fetcher_class().fetch, ["self", "possibly_batched_index"]):
        raise TypeError("fetch has other parameters")
    for function in (module._StatefulSingleProcessDataLoaderIter._next_data, module._worker_loop):
        if "fetch" not in inspect.unwrap(function).__code__.co_names:
            raise TypeError(f"{function.__name__} does not call fetch")
    kinds = module._DatasetKind
    fetcher = kinds.create_fetcher(kinds.Map, [], True, list, False)
    if type(fetcher) is not _fetcher_class():
        raise TypeError("there is another fetcher")
    _dataset_for(fetcher)


def _step_aside(reason: str) -> None:
    current_runtime().job.warn("torchdata's private API", _FALLBACK.format(reason=reason))


def _warning_hooks(module: Any, reason: str) -> list[Hook]:
    """The warning waits for a loader, since many programs import torchdata and never use it."""
    loader: Any = getattr(module, "StatefulDataLoader", None)
    if loader is None:
        return []
    original = loader.__iter__

    @functools.wraps(original)
    def iterate(self: Any) -> Any:
        _step_aside(reason)
        return original(self)

    return [Hook(loader, "__iter__", iterate)]


class _Epoch(NamedTuple):
    number: int
    draws: Any  # the sampler's iterator
    requests: Requests


def _requesting(next_index: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(next_index)
    def next_request(iterator: Any) -> Any:
        try:
            requests = _requests_of(iterator)
        except AttributeError as error:
            _step_aside(str(error))
            requests = None
        if requests is None:
            return next_index(iterator)
        try:
            drawn = next_index(iterator)
        except StopIteration:
            requests.close()
            raise
        return _Parcel(requests.make(drawn))

    return next_request


def _requests_of(iterator: Any) -> Requests | None:
    """Each new epoch, and each resumed one, has another iterator of the sampler."""
    if isinstance(iterator._dataset, data.IterableDataset):
        return None
    draws = iterator._sampler_iter
    epoch: _Epoch | None = vars(iterator).get("_steadyfs_epoch")
    if epoch is None or epoch.draws is not draws:
        number = epoch.number + 1 if epoch else 1
        in_order = getattr(iterator, "_in_order", True)
        dealing = Dealing(batched=iterator._auto_collation, workers=iterator._num_workers, in_order=in_order)
        epoch = _Epoch(number, draws, Requests(number, dealing, Forecast(draws, dealing)))
        iterator._steadyfs_epoch = epoch
    return epoch.requests


class _Parcel:
    """A request for torch's fetcher. Unpickling it prepares a worker, which may have started before `install`."""

    def __init__(self, request: BatchRequest) -> None:
        self.request = request

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, (self.request,)


def _receive(request: BatchRequest) -> _Parcel:
    fetcher = _fetcher_class()
    if not hasattr(fetcher.fetch, "serves_requests"):
        fetcher.fetch = _serving(fetcher.fetch)
    return _Parcel(request)


def _serving(fetch: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    @functools.wraps(fetch)
    def serve(self: Any, possibly_batched_index: Any) -> Any:
        if type(possibly_batched_index) is not _Parcel:
            return fetch(self, possibly_batched_index)
        if "_steadyfs_dataset" not in vars(self):
            self._steadyfs_dataset = _dataset_for(self)
        return self._steadyfs_dataset[possibly_batched_index.request]

    vars(serve)["serves_requests"] = True
    return serve


def _dataset_for(fetcher: Any) -> ReadAheadDataset:
    return ReadAheadDataset(
        fetcher.dataset, fetcher.collate_fn, batched=fetcher.auto_collation, skip_corrupt=0, draws_any_index=False
    )
