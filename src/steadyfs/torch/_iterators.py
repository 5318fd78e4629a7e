"""torch's own iterators, given a view of the loader in which a ReadAheadDataset takes the data set's place."""

import multiprocessing
import pickle
from collections.abc import Callable, Sized
from functools import partial
from typing import Any

from PIL import Image
from torch.utils import data
from torch.utils.data import dataloader

from .._base.job import log
from .._read import process
from . import _explain, _spawn
from ._dataset import ReadAheadDataset
from ._preview import SamplerPreview


def iterate(loader: Any, paths: Any = None, skip_corrupt: int = 0) -> Any:
    process.current()  # a wrong setting is reported here and once, and the workers get the right ones
    Image.preinit()  # likewise for Pillow's common formats
    view = _View(loader, paths, skip_corrupt)
    if not loader.num_workers:
        return _InProcess(view)
    loader.check_worker_number_rationality()
    return _InWorkers(view)


class _View:
    def __init__(self, loader: Any, paths: Any, skip_corrupt: int) -> None:
        self.loader = loader
        self.skip_corrupt = skip_corrupt
        dataset, batched = loader.dataset, loader._auto_collation
        if isinstance(dataset, data.IterableDataset | data.MapDataPipe):  # torch shards these by their type
            self.collate_fn = partial(_explain.collate, loader.collate_fn)
            self.skip_corrupt = 0
            return
        sampler = getattr(loader._index_sampler, "sampler", loader._index_sampler)
        spans = type(sampler) in (data.SequentialSampler, data.RandomSampler, data.DistributedSampler)
        self.dataset = ReadAheadDataset(
            dataset,
            loader.collate_fn,
            batched=batched,
            skip_corrupt=skip_corrupt,
            draws_any_index=spans and isinstance(dataset, Sized),
        )
        self._index_sampler = SamplerPreview(
            loader._index_sampler,
            batched=batched,
            workers=loader.num_workers,
            in_order=getattr(loader, "in_order", True),
            paths=paths,
        )
        self._auto_collation = False
        self.collate_fn = partial(_as_it_is)
        self.worker_init_fn = partial(_start_worker, loader.worker_init_fn)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)


def _as_it_is(batch: Any) -> Any:
    return batch


def _start_worker(users: Callable[[int], None] | None, worker: int) -> None:
    info: Any = data.get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)
    if users is not None:
        users(worker)


class _Skipping(dataloader._BaseDataLoaderIter):
    """Counts replaced samples in the main process, so that the limit is the epoch's and not each worker's."""

    def __init__(self, view: Any) -> None:
        self._allowed, self._skipped = view.skip_corrupt, 0
        super().__init__(view)

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        self._skipped = 0
        super()._reset(loader, first_iter)

    def _next_data(self) -> Any:
        result: Any = super()._next_data()
        if not self._allowed:
            return result
        batch, skipped = result
        for replacement in skipped:
            self._skipped += 1
            if self._skipped > self._allowed:
                raise _explain.too_many_corrupt(self._allowed, replacement.reason)
            log.warning("steadyfs: sample %s is replaced by sample %s: %s", *replacement)
        return batch


class _InProcess(_Skipping, dataloader._SingleProcessDataLoaderIter):
    pass


class _InWorkers(_Skipping, dataloader._MultiProcessingDataLoaderIter):
    def __init__(self, view: _View) -> None:
        loader = view.loader
        self._starting = (loader.multiprocessing_context or multiprocessing).get_start_method() != "fork"
        vars(view)["multiprocessing_context"] = _spawn.without_hang(loader.multiprocessing_context)
        try:
            super().__init__(view)
        except BrokenPipeError as error:
            raise RuntimeError(f"{error}. {_explain.MAIN_GUARD}") from error
        except (pickle.PicklingError, TypeError, AttributeError, NotImplementedError) as error:
            parts = {name: getattr(loader, name) for name in ("dataset", "collate_fn", "worker_init_fn")}
            if "pickl" in f"{error!r}".lower() or "local object" in str(error):
                raise pickle.PicklingError(f"{error}. {_explain.unpicklable(parts) or ''}") from error
            raise

    def _next_data(self) -> Any:
        try:
            batch = super()._next_data()
        except RuntimeError as error:
            if self._starting and "exited unexpectedly" in str(error):
                raise RuntimeError(f"{error}. {_explain.MAIN_GUARD}") from error
            raise
        self._starting = False
        return batch
