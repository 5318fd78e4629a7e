"""Seeing through Subset, ConcatDataset and wrappers. A layer is a data set, or one that it wraps."""

import bisect
import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.utils import data

from .fields import Keys
from .objects import Step, as_scalar, as_sequence, attribute_values, has_attribute, indexer_of, is_a, own_dict

_MOST_LAYERS = 16


class _SubsetIndices(NamedTuple):
    indices: Any
    look_up: Step | None


class Layers:
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._inner: dict[int, Any] = {}  # by wrapper
        self._subsets: dict[int, _SubsetIndices] = {}

    def unwrap(self, index: Any) -> tuple[list[Any], Keys]:
        """The layers that an index passes through, the outermost first, and the index as each sees it."""
        dataset: Any = self._dataset
        layers: list[Any] = []
        keys = []
        try:
            while dataset is not None and len(layers) < _MOST_LAYERS:
                layers.append(dataset)
                keys.append(index)
                dataset, index = self._inside(dataset, index)
        except Exception:  # for the data set to report
            pass
        return layers, tuple(keys)

    def all(self) -> Iterator[Any]:
        """Those of every index."""
        todo = [self._dataset]
        seen: set[int] = set()
        while todo:
            dataset = todo.pop()
            if dataset is None or id(dataset) in seen:
                continue
            seen.add(id(dataset))
            yield dataset
            with contextlib.suppress(Exception):  # for the data set to report
                todo += self._parts(dataset)

    def _parts(self, dataset: Any) -> list[Any]:
        if is_a(dataset, data.ConcatDataset):
            return list(as_sequence(dict.get(own_dict(dataset), "datasets")))
        if is_a(dataset, data.Subset):
            return [dict.get(own_dict(dataset), "dataset")]
        return [self._wrapped(dataset)]

    def _inside(self, dataset: Any, index: Any) -> tuple[Any, Any]:
        """The next layer, and the index as it sees it."""
        if issubclass(type(dataset), data.Subset):
            own = own_dict(dataset)
            indices = dict.get(own, "indices")
            subset = self._subsets.get(id(dataset))
            if subset is None or subset.indices is not indices:
                subset = _SubsetIndices(indices, indexer_of(indices))
                self._subsets[id(dataset)] = subset
            if subset.look_up:
                return dict.get(own, "dataset"), subset.look_up(as_scalar(index))
        elif issubclass(type(dataset), data.ConcatDataset):
            own = own_dict(dataset)
            index = as_scalar(index)
            ends = as_sequence(dict.get(own, "cumulative_sizes"))
            part = bisect.bisect_right(ends, index, key=as_scalar)
            start = as_scalar(ends[part - 1]) if part else 0
            return as_sequence(dict.get(own, "datasets"))[part], index - start
        return self._wrapped(dataset), index

    def _wrapped(self, dataset: Any) -> Any:
        """The one data set inside a wrapper, which most likely gets the same index."""
        if id(dataset) not in self._inner:
            inner = {id(value): value for value in attribute_values(dataset) if _is_dataset(value)}
            self._inner[id(dataset)] = inner.popitem()[1] if len(inner) == 1 else None
        return self._inner[id(dataset)]


def gives_paths(value: Any) -> bool:
    with contextlib.suppress(Exception):
        return has_attribute(value, "steadyfs_paths") and not is_a(value, type)
    return False


def _is_dataset(value: Any) -> bool:
    return is_a(value, data.Dataset) or gives_paths(value)
