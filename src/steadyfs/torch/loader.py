"""The loader: torch's own iterator, with a SamplerPreview for its sampler and a ReadAheadDataset for its data set."""

import multiprocessing
import pickle
from collections.abc import Callable, Iterable, Sequence, Sized
from functools import partial
from typing import Any

from PIL import Image
from torch.utils import data

from .._base.job import log
from .._read.routing import AnyPath
from .._runtime import current_runtime
from . import _compat, _explain, _spawn
from ._dataset import BatchWithReplacements, ReadAheadDataset
from ._given import as_function
from ._preview import SamplerPreview
from ._requests import Dealing
from .distributed import DistributedSampler

_Files = AnyPath | Iterable[AnyPath] | None


class DataLoader[T](_compat.LoaderBase[T]):
    """Takes the arguments of torch's DataLoader and gives the same batches, while it fetches the coming samples' files.

    Args:
        paths: A function from an index to that sample's path or paths, or a sequence of them. Needed only where
            the loader says that it found no rule by itself. It is used in the main process.
        skip_corrupt: How many corrupt samples an epoch may replace with other samples. Each is logged.
    """

    def __init__(
        self,
        dataset: data.Dataset[T],
        *args: Any,
        paths: Callable[[Any], _Files] | Sequence[_Files] | None = None,
        skip_corrupt: int = 0,
        **kwargs: Any,
    ) -> None:
        if isinstance(paths, str | bytes) or not (paths is None or callable(paths) or hasattr(paths, "__getitem__")):
            raise TypeError("paths must be a function from an index to that sample's paths, or a sequence of them")
        if isinstance(skip_corrupt, bool) or not isinstance(skip_corrupt, int) or skip_corrupt < 0:
            raise ValueError(f"skip_corrupt is the number of samples that an epoch may replace, not {skip_corrupt!r}")
        if isinstance(dataset, data.IterableDataset) and (paths is not None or skip_corrupt):
            raise ValueError("paths and skip_corrupt need indices; in an iterable data set, use steadyfs.prefetch")
        super().__init__(dataset, *args, **kwargs)
        # Lightning rebuilds a loader from the attributes that are named like its arguments.
        self.paths = paths
        self.skip_corrupt = skip_corrupt

    def _new_iterator(self) -> Any:
        return new_iterator(self, self.paths, self.skip_corrupt)


def new_iterator(loader: Any, paths: Any = None, skip_corrupt: int = 0) -> Any:
    """An iterator that reads ahead, for any of torch's loaders. Only if `_compat.is_supported()`."""
    current_runtime()  # a wrong setting is reported here and once, and the workers get the right ones
    Image.preinit()  # likewise for Pillow's common formats
    view = _compat.LoaderView(loader)
    if isinstance(loader.dataset, data.IterableDataset | data.MapDataPipe):  # torch shards these by their type
        view.collate_fn = partial(_explain.collate, loader.collate_fn)
        skip_corrupt = 0
    else:
        _add_read_ahead(view, loader, paths, skip_corrupt)
    if not loader.num_workers:
        return _compat.new_iterator(view, _BatchReceiver(skip_corrupt, workers_import_main=False))
    return _start_workers(view, loader, skip_corrupt)


def _add_read_ahead(view: _compat.LoaderView, loader: Any, paths: Any, skip_corrupt: int) -> None:
    sampler = _compat.index_sampler(loader)
    batched = _compat.is_batched(loader)
    innermost = getattr(sampler, "sampler", sampler)
    covers_dataset = type(innermost) in (data.SequentialSampler, data.RandomSampler, data.DistributedSampler)
    dataset = ReadAheadDataset(
        loader.dataset,
        loader.collate_fn,
        batched=batched,
        skip_corrupt=skip_corrupt,
        draws_any_index=covers_dataset and isinstance(loader.dataset, Sized),
    )
    in_order = getattr(loader, "in_order", True)
    dealing = Dealing(batched=batched, workers=loader.num_workers, in_order=in_order, paths=as_function(paths))
    if isinstance(innermost, DistributedSampler):
        dealing = dealing._replace(passing=lambda indices: frozenset(innermost.overflow.intersection(indices)))
    view.index_directly(dataset, SamplerPreview(sampler, dealing))
    view.collate_fn = _already_collated
    view.worker_init_fn = partial(_init_worker, loader.worker_init_fn)


def _already_collated(batch: Any) -> Any:
    return batch


def _init_worker(users_init: Callable[[int], None] | None, worker: int) -> None:
    """`get_worker_info().dataset` must be the user's data set, and not the ReadAheadDataset round it."""
    info: Any = data.get_worker_info()
    _compat.set_worker_dataset(info, info.dataset.dataset)
    if users_init is not None:
        users_init(worker)


def _start_workers(view: _compat.LoaderView, loader: Any, skip_corrupt: int) -> Any:
    context = loader.multiprocessing_context or multiprocessing
    start_method = context.get_start_method()
    if start_method == "spawn" and _spawn.IS_AVAILABLE:
        view.multiprocessing_context = _spawn.Context(context)
    try:
        return _compat.new_iterator(view, _BatchReceiver(skip_corrupt, workers_import_main=start_method != "fork"))
    except BrokenPipeError as error:
        raise _explain.died_while_starting(error) from error
    except (pickle.PicklingError, TypeError, AttributeError, NotImplementedError) as error:
        if "pickl" not in repr(error).lower() and "local object" not in str(error):
            raise
        parts = {name: getattr(loader, name) for name in ("dataset", "collate_fn", "worker_init_fn")}
        raise pickle.PicklingError(f"{error}. {_explain.unpicklable(parts)}") from error


class _BatchReceiver:
    """Takes each batch in the main process, where skip_corrupt can be the epoch's limit and not each worker's."""

    def __init__(self, skip_corrupt: int, *, workers_import_main: bool) -> None:
        self._skip_corrupt = skip_corrupt
        self._replaced = 0
        self._may_be_importing_main = workers_import_main

    def start_epoch(self) -> None:
        self._replaced = 0

    def next_batch(self, from_torch: Callable[[], Any]) -> Any:
        try:
            received = from_torch()
        except RuntimeError as error:
            if self._may_be_importing_main and "exited unexpectedly" in str(error):
                raise _explain.died_while_starting(error) from error
            raise
        self._may_be_importing_main = False
        return self._count_replacements(received) if self._skip_corrupt else received

    def _count_replacements(self, received: BatchWithReplacements) -> Any:
        for corrupt, substitute, reason in received.replacements:
            self._replaced += 1
            if self._replaced > self._skip_corrupt:
                raise _explain.too_many_corrupt(self._skip_corrupt, reason)
            log.warning("steadyfs: sample %s is replaced by sample %s: %s", corrupt, substitute, reason)
        return received.batch
