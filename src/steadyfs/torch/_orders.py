"""In the main process: each batch's indices, together with those that the same worker gets next."""

import copy
import itertools
import os
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils import data

from .._base.text import printable
from .._read import process
from .._read.routes import PATH_TYPES, one_or_many

#: Samples that each worker knows of beyond its current batch.
DEPTH = 128

#: A batch's number, its indices and, if the user gave `paths`, each sample's paths.
Notice = tuple[int, list[Any], list[list[str]] | None]
#: The epoch, the batch's number, what the sampler gave for it, and the batches that this worker has not heard of.
Order = tuple[int, int, Any, list[Notice]]

_COPYABLE: tuple[type, ...] = (type(iter([])), type(iter(())), type(iter(range(0))))


def members(drawn: Any, batched: bool) -> list[Any]:
    """Without automatic batching, a sampler may still give a list of indices."""
    return list(drawn) if batched or isinstance(drawn, list) else [drawn]


class Orders:
    def __init__(self, sampler: Any, batched: bool, workers: int, in_order: bool, paths: Any) -> None:
        self._sampler = sampler
        self._batched = batched
        self._workers = max(workers, 1)
        self._in_order = in_order
        self._paths: Any = paths if paths is None or callable(paths) else getattr(paths, "iloc", paths).__getitem__
        self._epoch = 0

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Order]:
        # Not a generator: a sampler's own __iter__ may draw random numbers, and must run exactly when torch's would.
        self._epoch += 1
        sampler = self._sampler
        if getattr(type(sampler), "__iter__", None) is not data.BatchSampler.__iter__:
            tap = _Tap(sampler)
            return self._orders(self._epoch, iter(tap), tap.preview())
        tap = _Tap(sampler.sampler)
        real, preview = (data.BatchSampler.__iter__(_Over(sampler, part)) for part in (tap, tap.preview()))
        return self._orders(self._epoch, real, preview)

    def _orders(self, epoch: int, real: Iterator[Any], preview: Iterator[Any]) -> Iterator[Order]:
        previews = enumerate(preview)
        coming: deque[tuple[int, list[Any]]] = deque()  # foreseen, and not yet drawn
        unsent: list[list[Notice]] = [[] for _ in range(self._workers)]
        samples = 0
        for number, drawn in enumerate(real):
            if isinstance(drawn, Iterator):
                drawn = list(drawn)
            indices = members(drawn, self._batched)
            while samples < (len(indices) + DEPTH) * self._workers and (foreseen := next(previews, None)):
                later, batch = foreseen[0], members(foreseen[1], self._batched)
                coming.append((later, batch))
                unsent[later % self._workers].append(self._notice(later, batch))
                samples += len(batch)
            # torch deals batches to the workers in turn.
            notices, unsent[number % self._workers] = unsent[number % self._workers], []
            announced = coming.popleft()[1] if coming else []
            samples -= len(announced)
            if len(announced) != len(indices) or not self._in_order:
                notices.insert(0, self._notice(number, indices))
            yield epoch, number, drawn, notices

    def _notice(self, number: int, indices: list[Any]) -> Notice:
        return number, indices, self._paths and [self._paths_of(index) for index in indices]

    def _paths_of(self, index: Any) -> list[str]:
        """Labels and gaps are left out. These are only hints, so a bad one ends no run."""
        try:
            given = self._paths(index)
        except LookupError as error:
            given = error
        several = one_or_many(given) if isinstance(given, (*PATH_TYPES, Iterable)) else ()
        paths = [os.fsdecode(file) for file in several if isinstance(file, PATH_TYPES)]
        if not paths and given is not None and not isinstance(given, list | tuple):
            message = f"paths= gives no path for index {index}, but {printable(repr(given))[:200]}."
            process.current().job.warn("paths", f"{message} Such samples are not read ahead.")
        return paths


class _Over:
    """The user's batch sampler, over other indices."""

    def __init__(self, batch_sampler: Any, sampler: Iterable[Any]) -> None:
        self._batch_sampler, self.sampler = batch_sampler, sampler

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batch_sampler, name)


class _Tap:
    """Iterates over a sampler exactly as torch would, and shows what is to come where looking changes nothing."""

    def __init__(self, sampler: Iterable[Any]) -> None:
        self._sampler = sampler
        self._twin: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        real = iter(self._sampler)
        if isinstance(real, _COPYABLE) or (type(self._sampler).__name__, type(real).__name__) == (
            "ndarray",
            "iterator",
        ):
            self._twin = (item for item in copy.copy(real) if not isinstance(item, Iterator))
        elif _is_decided_by_first_draw(self._sampler):
            real, twin = itertools.tee(real)
            # Never past the last index: on the way out, RandomSampler uses its generator once more.
            self._twin = itertools.islice(twin, len(self._sampler))  # type: ignore[arg-type]
        return real

    def preview(self) -> Iterator[Any]:
        """To be started only after the first real draw."""
        yield from self._twin


def _is_decided_by_first_draw(sampler: Any) -> bool:
    method: Any = getattr(type(sampler), "__iter__", None)
    if method is data.RandomSampler.__iter__:
        # Without a generator of the user's, it seeds a private one.
        return sampler.generator is None or not (sampler.replacement or len(sampler) > len(sampler.data_source))
    if method in (data.SubsetRandomSampler.__iter__, data.WeightedRandomSampler.__iter__):
        return True
    return (
        "lightning" in getattr(method, "__module__", "") and method.__qualname__ == "DistributedSamplerWrapper.__iter__"
    )
