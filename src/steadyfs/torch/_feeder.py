"""In each worker: builds a batch as torch would, while the files of the coming samples are fetched."""

import itertools
import re
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from PIL import UnidentifiedImageError
from torch.utils import data

from .._base.text import printable
from .._image import is_bad_data
from .._read.routes import Target
from . import _explain
from ._infer import PathFinder
from ._orders import Order, members
from ._plan import Plan

_MAYBE_CORRUPT = (OSError, SyntaxError, ValueError)
_DECODING = re.compile(r"PIL\.(Image\.open|(ImageFile|\w+ImagePlugin)\.load)")


class Feeder:
    """Stands in for the data set inside torch's iterator, which hands it orders for indices."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any], batched: bool, skips: int, spans: bool) -> None:
        self.dataset = dataset
        self._collate = collate
        self._batched = batched
        self._skips = skips
        self._spans = spans  # whether the sampler covers the data set, so that any index may stand in for another
        self._plan: Plan | None = None
        self._good: deque[Any] = deque(maxlen=16)

    def __getitem__(self, order: Order) -> Any:
        epoch, number, drawn, notices = order
        if self._plan is None or self._plan.epoch != epoch:
            self._plan = Plan(epoch, self._plan.finder if self._plan else PathFinder(self.dataset))
        with self._plan.batch(number, notices):
            return self._build(self._plan, drawn)

    def _build(self, plan: Plan, drawn: Any) -> Any:
        indices = members(drawn, self._batched)
        skipped: list[str] = []
        if not self._batched or _reads_in_batches(self.dataset):
            samples, files = self._at_once(plan, drawn, indices, skipped)
        else:
            samples, files = [], []
            for position, index in enumerate(indices):
                try:
                    sample, read = plan.watch(self.dataset.__getitem__, index, [index])
                except _MAYBE_CORRUPT as error:
                    indices[position], sample, read = self._replace(index, error, indices, skipped)
                samples.append(sample)
                files.append(read[0])
        if self._skips:
            self._good.extend(indices)
        batch = _explain.collate(self._collate, samples, indices if self._batched else None, files)
        return (batch, skipped) if self._skips else batch

    def _at_once(
        self, plan: Plan, drawn: Any, indices: list[Any], skipped: list[str]
    ) -> tuple[Any, list[list[Target]]]:
        get = self.dataset.__getitems__ if self._batched else self.dataset.__getitem__
        try:
            return plan.watch(get, drawn, indices)
        except _MAYBE_CORRUPT as error:
            if not self._skips or not _is_corrupt(error):
                raise
            if not self._batched and not isinstance(drawn, list):
                return self._replace(drawn, error, indices, skipped)[1:]
        # Only now, when the epoch would otherwise end, are samples read an extra time, to find the corrupt ones.
        for position, index in enumerate(indices):
            try:
                self._one(index)
            except _MAYBE_CORRUPT as error:
                indices[position] = self._replace(index, error, indices, skipped)[0]
        return plan.watch(get, indices, indices)

    def _one(self, index: Any) -> Any:
        return (
            self.dataset.__getitems__([index])
            if self._batched and _reads_in_batches(self.dataset)
            else self.dataset[index]
        )

    def _replace(
        self, index: Any, error: Exception, batch: list[Any], skipped: list[str]
    ) -> tuple[Any, Any, list[list[Target]]]:
        """Another sample that the sampler could have drawn, chosen without using any random number."""
        assert self._plan is not None
        if not (self._skips and _is_corrupt(error)):
            raise error
        if len(skipped) < self._skips:
            tried = [index]
            for other in itertools.islice(self._stand_ins(index, batch), self._skips + 64):
                if other not in tried:
                    tried.append(other)
                    try:
                        sample, read = self._plan.watch(self._one, other, [other])
                    except _MAYBE_CORRUPT as another:
                        if _is_corrupt(another):
                            continue
                        raise
                    skipped.append(f"sample {index} is replaced by sample {other}: {printable(error)}")
                    return other, sample, read
        raise _explain.too_many_corrupt(self._skips, str(error))

    def _stand_ins(self, index: Any, batch: list[Any]) -> Iterator[Any]:
        assert self._plan is not None
        while self._good:
            yield self._good.popleft()
        yield from batch
        yield from self._plan.coming()
        if self._spans:
            yield from ((index + step) % len(self.dataset) for step in range(1, len(self.dataset)))


def _is_corrupt(error: Exception) -> bool:
    """Where the data set calls Pillow itself, bad data is a plain error from within its `open` or a `load`."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    calls = (f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}" for frame in frames)
    return isinstance(error, UnidentifiedImageError) or (is_bad_data(error) and any(map(_DECODING.fullmatch, calls)))


def _reads_in_batches(dataset: Any) -> bool:
    """Subset's __getitems__ only loops, unless the data set within has one of its own."""
    while getattr(type(dataset), "__getitems__", None) is data.Subset.__getitems__:
        if type(dataset).__getitem__ is not data.Subset.__getitem__:
            break
        dataset = dataset.dataset
    return bool(getattr(dataset, "__getitems__", None))
