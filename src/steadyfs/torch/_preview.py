"""In the main process: each batch's indices, together with those that the same worker gets next."""

import copy
import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch.utils import data

from .._base.text import printable
from .._read.routing import PATH_TYPES, one_or_many
from .._runtime import current_runtime

#: Samples that each worker knows of beyond its current batch.
DEPTH = 128

_COPYABLE: tuple[type, ...] = (type(iter([])), type(iter(())), type(iter(range(0))))


class UpcomingBatch(NamedTuple):
    """A batch that a worker is told of, so that it can fetch the files."""

    number: int
    indices: list[Any]
    paths: list[list[str]] | None  # each sample's, only if the user gave paths=


class BatchRequest(NamedTuple):
    """What torch carries to a worker in place of a batch's indices."""

    epoch: int
    number: int
    drawn: Any  # what the user's sampler gave
    upcoming: list[UpcomingBatch]  # only those that this worker has not yet been told of


def indices_in(drawn: Any, batched: bool) -> list[Any]:
    """Without automatic batching, a sampler may still give a list of indices."""
    return list(drawn) if batched or isinstance(drawn, list) else [drawn]


class SamplerPreview:
    """Takes the sampler's place inside torch's iterator, and gives a BatchRequest for each of its draws."""

    def __init__(self, sampler: Any, *, batched: bool, workers: int, in_order: bool, paths: Any) -> None:
        self._sampler = sampler
        self._batched = batched
        self._workers = max(workers, 1)
        self._in_order = in_order
        self._paths = None if paths is None else _as_function(paths)
        self._epoch = 0

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[BatchRequest]:
        # Not a generator: a sampler's own __iter__ may draw random numbers, and must run exactly when torch's would.
        self._epoch += 1
        sampler = self._sampler
        real: Iterator[Any]
        preview: Iterator[Any]
        if getattr(type(sampler), "__iter__", None) is data.BatchSampler.__iter__:
            peekable = _PeekableSampler(sampler.sampler)
            real = _in_batches(sampler, peekable)
            preview = _in_batches(sampler, peekable.preview())
        else:
            peekable = _PeekableSampler(sampler)
            real = iter(peekable)
            preview = peekable.preview()
        return self._requests(self._epoch, real, preview)

    def _requests(self, epoch: int, real: Iterator[Any], preview: Iterator[Any]) -> Iterator[BatchRequest]:
        previewed = (self._upcoming(number, indices_in(drawn, self._batched)) for number, drawn in enumerate(preview))
        sizes: deque[int] = deque()  # of the batches that are previewed, and not yet drawn
        samples_ahead = 0
        unsent: list[list[UpcomingBatch]] = [[] for _ in range(self._workers)]
        for number, drawn in enumerate(real):
            if isinstance(drawn, Iterator):
                drawn = list(drawn)
            indices = indices_in(drawn, self._batched)
            while samples_ahead < (len(indices) + DEPTH) * self._workers:
                batch = next(previewed, None)
                if batch is None:
                    break
                sizes.append(len(batch.indices))
                samples_ahead += len(batch.indices)
                unsent[batch.number % self._workers].append(batch)
            worker = number % self._workers  # torch deals batches to the workers in turn
            upcoming = unsent[worker]
            unsent[worker] = []
            previewed_size = sizes.popleft() if sizes else 0
            samples_ahead -= previewed_size
            if previewed_size != len(indices) or not self._in_order:
                upcoming.insert(0, self._upcoming(number, indices))
            yield BatchRequest(epoch, number, drawn, upcoming)

    def _upcoming(self, number: int, indices: list[Any]) -> UpcomingBatch:
        if self._paths is None:
            return UpcomingBatch(number, indices, None)
        return UpcomingBatch(number, indices, [_given_paths(self._paths, index) for index in indices])


def _as_function(paths: Any) -> Callable[[Any], Any]:
    """The user's `paths`. A pandas column is read by position."""
    function: Callable[[Any], Any] = paths if callable(paths) else getattr(paths, "iloc", paths).__getitem__
    return function


def _given_paths(paths_of: Callable[[Any], Any], index: Any) -> list[str]:
    """Labels and gaps are left out. These are only hints, so a bad one ends no run."""
    try:
        given = paths_of(index)
    except LookupError as error:
        given = error
    several = one_or_many(given) if isinstance(given, (*PATH_TYPES, Iterable)) else ()
    paths = [os.fsdecode(file) for file in several if isinstance(file, PATH_TYPES)]
    if not paths and given is not None and not isinstance(given, list | tuple):
        message = f"paths= gives no path for index {index}, but {printable(repr(given))[:200]}."
        current_runtime().job.warn("paths", f"{message} Such samples are not read ahead.")
    return paths


def _in_batches(batch_sampler: Any, indices: Iterable[Any]) -> Iterator[list[Any]]:
    """Group `indices` as `batch_sampler` groups those of its own sampler."""
    view: Any = _BatchSamplerView(batch_sampler, indices)
    return data.BatchSampler.__iter__(view)


class _BatchSamplerView:
    """The user's batch sampler, with another sampler inside."""

    def __init__(self, batch_sampler: Any, sampler: Iterable[Any]) -> None:
        self._batch_sampler = batch_sampler
        self.sampler = sampler

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batch_sampler, name)


class _PeekableSampler:
    """Iterates over a sampler exactly as torch would, and shows what is to come where looking changes nothing."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self._preview: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        real: Iterator[Any] = iter(self._sampler)
        is_array = type(self._sampler).__name__ == "ndarray" and type(real).__name__ == "iterator"
        if isinstance(real, _COPYABLE) or is_array:
            self._preview = (item for item in copy.copy(real) if not isinstance(item, Iterator))
        elif _is_decided_by_first_draw(self._sampler):
            real, preview = itertools.tee(real)
            # Never past the last index: on the way out, RandomSampler uses its generator once more.
            self._preview = itertools.islice(preview, len(self._sampler))
        return real

    def preview(self) -> Iterator[Any]:
        """To be started only after the first real draw."""
        yield from self._preview


def _is_decided_by_first_draw(sampler: Any) -> bool:
    method: Any = getattr(type(sampler), "__iter__", None)
    if method is data.RandomSampler.__iter__:
        if sampler.generator is None:  # it then seeds a private one
            return True
        return not sampler.replacement and len(sampler) <= len(sampler.data_source)
    if method in (data.SubsetRandomSampler.__iter__, data.WeightedRandomSampler.__iter__):
        return True
    is_lightnings = "lightning" in getattr(method, "__module__", "")
    return is_lightnings and method.__qualname__ == "DistributedSamplerWrapper.__iter__"
