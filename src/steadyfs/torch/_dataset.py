"""In each worker: builds a batch as torch would, while the files of the coming samples are fetched."""

import itertools
import re
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from PIL import UnidentifiedImageError
from torch.utils import data

from .._base.text import printable
from .._image import is_bad_data
from .._read.routing import Target
from . import _explain
from ._infer import PathFinder
from ._read_ahead import EpochReadAhead
from ._requests import BatchRequest, indices_in

_MAYBE_CORRUPT = (OSError, SyntaxError, ValueError)
_DECODING = re.compile(r"PIL\.(Image\.open|(ImageFile|\w+ImagePlugin)\.load)")
_EXTRA_CANDIDATES = 64  # to try as a corrupt sample's substitute, beyond those that may be corrupt themselves


class Replacement(NamedTuple):
    """A corrupt sample that was replaced. The indices are given as text, or torch would pin those that are tensors."""

    corrupt: str
    substitute: str
    reason: str


class BatchWithReplacements(NamedTuple):
    """What a worker sends back in place of a batch, if skip_corrupt is set."""

    batch: Any
    replacements: list[Replacement]


class _Substitute(NamedTuple):
    key: Any  # its index
    sample: Any
    files: list[list[Target]]


class ReadAheadDataset:
    """Takes the data set's place inside torch's iterator, and gives a whole batch for each BatchRequest."""

    def __init__(
        self, dataset: Any, collate: Callable[[Any], Any], *, batched: bool, skip_corrupt: int, draws_any_index: bool
    ) -> None:
        self.dataset = dataset
        self._collate = collate
        self._batched = batched
        self._skip_corrupt = skip_corrupt
        self._draws_any_index = draws_any_index  # the sampler does, so any sample may replace a corrupt one
        self._read_ahead: EpochReadAhead | None = None
        self._recent_good: deque[Any] = deque(maxlen=16)
        self._replacements: list[Replacement] = []  # in the current batch

    def __getitem__(self, request: BatchRequest) -> Any:
        if self._read_ahead is None:
            self._read_ahead = EpochReadAhead(request.epoch, PathFinder(self.dataset))
        elif self._read_ahead.epoch != request.epoch:
            self._read_ahead = EpochReadAhead(request.epoch, self._read_ahead.finder)
        with self._read_ahead.batch(request):
            return self._build(self._read_ahead, request.drawn)

    def _build(self, read_ahead: EpochReadAhead, drawn: Any) -> Any:
        indices = indices_in(drawn, self._batched)
        self._replacements = []
        if self._batched and not _reads_in_batches(self.dataset):
            samples, files = self._read_one_by_one(read_ahead, indices)
        else:
            samples, files = self._read_at_once(read_ahead, drawn, indices)
        if self._skip_corrupt:
            self._recent_good.extend(indices)
        batch = _explain.collate(self._collate, samples, indices if self._batched else None, files)
        return BatchWithReplacements(batch, self._replacements) if self._skip_corrupt else batch

    def _read_one_by_one(self, read_ahead: EpochReadAhead, indices: list[Any]) -> tuple[Any, list[list[Target]]]:
        """The samples, and each one's files. A substitute's index is written into `indices`."""
        samples = []
        files = []
        for position, index in enumerate(indices):
            try:
                sample, read = read_ahead.watch(self.dataset.__getitem__, index, [index])
            except _MAYBE_CORRUPT as error:
                indices[position], sample, read = self._replace(read_ahead, index, error, indices)
            samples.append(sample)
            files.append(read[0])
        return samples, files

    def _read_at_once(
        self, read_ahead: EpochReadAhead, drawn: Any, indices: list[Any]
    ) -> tuple[Any, list[list[Target]]]:
        """Likewise, for a data set that is called once for all that was drawn."""
        get = self.dataset.__getitems__ if self._batched else self.dataset.__getitem__
        try:
            return read_ahead.watch(get, drawn, indices)
        except _MAYBE_CORRUPT as error:
            if not self._skip_corrupt or not _is_corrupt(error):
                raise
            if not self._batched and not isinstance(drawn, list):
                substitute = self._replace(read_ahead, drawn, error, indices)
                return substitute.sample, substitute.files
        # Only now, when the epoch would otherwise end, are samples read an extra time, to find the corrupt ones.
        for position, index in enumerate(indices):
            try:
                self._read_alone(index)
            except _MAYBE_CORRUPT as error:
                indices[position] = self._replace(read_ahead, index, error, indices).key
        return read_ahead.watch(get, indices, indices)

    def _read_alone(self, index: Any) -> Any:
        if self._batched and _reads_in_batches(self.dataset):
            return self.dataset.__getitems__([index])
        return self.dataset[index]

    def _replace(self, read_ahead: EpochReadAhead, index: Any, error: Exception, batch: list[Any]) -> _Substitute:
        """Another sample that the sampler could have drawn, chosen without using any random number."""
        if not self._skip_corrupt or not _is_corrupt(error):
            raise error
        if len(self._replacements) >= self._skip_corrupt:
            raise _explain.too_many_corrupt(self._skip_corrupt, str(error))
        tried = [index]
        candidates = self._candidates(read_ahead, index, batch)
        for other in itertools.islice(candidates, self._skip_corrupt + _EXTRA_CANDIDATES):
            if other in tried:
                continue
            tried.append(other)
            try:
                sample, files = read_ahead.watch(self._read_alone, other, [other])
            except _MAYBE_CORRUPT as another:
                if _is_corrupt(another):
                    continue
                raise
            self._replacements.append(Replacement(f"{index}", f"{other}", printable(error)))
            return _Substitute(other, sample, files)
        raise _explain.too_many_corrupt(self._skip_corrupt, str(error))

    def _candidates(self, read_ahead: EpochReadAhead, index: Any, batch: list[Any]) -> Iterator[Any]:
        while self._recent_good:
            yield self._recent_good.popleft()
        yield from batch
        yield from read_ahead.upcoming_indices()
        if self._draws_any_index:
            size = len(self.dataset)
            yield from ((index + step) % size for step in range(1, size))


def _is_corrupt(error: Exception) -> bool:
    """Where the data set calls Pillow itself, bad data is a plain error from within its `open` or a `load`."""
    if isinstance(error, UnidentifiedImageError):
        return True
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    calls = (f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}" for frame in frames)
    return is_bad_data(error) and any(map(_DECODING.fullmatch, calls))


def _reads_in_batches(dataset: Any) -> bool:
    """Subset's __getitems__ only loops, unless the data set within has one of its own."""
    while getattr(type(dataset), "__getitems__", None) is data.Subset.__getitems__:
        if type(dataset).__getitem__ is not data.Subset.__getitem__:
            break
        dataset = dataset.dataset
    return bool(getattr(dataset, "__getitems__", None))
