"""Standing in for a sampler, and peeking at the coming draws of those that are known to allow it."""

import copy
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils import data

from ._forecast import Forecast
from ._requests import BatchRequest, Dealing, Guess, Preview, Requests, indices_in

_COPYABLE: tuple[type, ...] = (type(iter([])), type(iter(())), type(iter(range(0))))


class SamplerPreview:
    """Takes the sampler's place inside torch's iterator, and gives a BatchRequest for each of its draws."""

    def __init__(self, sampler: Any, dealing: Dealing) -> None:
        self._sampler = sampler
        self._dealing = dealing
        self._epoch = 0

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[BatchRequest]:
        # Not a generator: a sampler's own __iter__ may draw random numbers, and must run exactly when torch's would.
        self._epoch += 1
        return _Epoch(self._epoch, self._sampler, self._dealing)


class _Epoch(Iterator[BatchRequest]):
    def __init__(self, number: int, sampler: Any, dealing: Dealing) -> None:
        self._number = number
        self._dealing = dealing
        self._requests: Requests | None = None
        self._real: Iterator[Any]
        self._peeked: Iterator[Any]
        if getattr(type(sampler), "__iter__", None) is data.BatchSampler.__iter__:
            self._peekable = _PeekableSampler(sampler.sampler)
            self._real = _in_batches(sampler, self._peekable)
            self._peeked = _in_batches(sampler, self._peekable.preview())
        else:
            self._peekable = _PeekableSampler(sampler)
            self._real = iter(self._peekable)
            self._peeked = self._peekable.preview()

    def __next__(self) -> BatchRequest:
        try:
            drawn = next(self._real)
        except StopIteration:
            if self._requests:
                self._requests.close()
            raise
        if self._requests is None:
            self._requests = Requests(self._number, self._dealing, self._choose_preview())
        return self._requests.make(drawn)

    def _choose_preview(self) -> Preview:
        if self._peekable.can_peek:
            return _Peek(self._peeked, self._dealing.batched)
        return Forecast(self._real, self._dealing)


class _Peek:
    """A preview that is known to be right."""

    def __init__(self, draws: Iterator[Any], batched: bool) -> None:
        self._guesses = (Guess(number, indices_in(drawn, batched)) for number, drawn in enumerate(draws))

    def confirm(self, number: int, indices: list[Any]) -> bool:
        return True

    def next_guess(self) -> Guess | None:
        return next(self._guesses, None)

    def close(self) -> None:
        pass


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
        self._preview: Iterator[Any] | None = None

    @property
    def can_peek(self) -> bool:
        """It is known only after the first real draw."""
        return self._preview is not None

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
        yield from self._preview or ()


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
