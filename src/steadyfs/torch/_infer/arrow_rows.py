"""The columns of a Hugging Face data set. A cell's bytes, as in an Image or Audio column, are never touched."""

import bisect
import itertools
import operator
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

from .objects import Step, is_a, loaded_class, own_dict

_MOST_COLUMNS = 64
_MOST_ITEMS = 32  # of a list in a cell


def is_dataset(value: Any) -> bool:
    return is_a(value, loaded_class("datasets.arrow_dataset", "Dataset"))


def tables_of(value: Any) -> Iterator[Step]:
    if not is_dataset(value):
        return
    own = own_dict(value)
    indices = dict.get(own, "_indices")  # after a shuffle, a selection or a split
    order = None if indices is None else _Column(indices.table.column(0))
    for column in own["_data"].table.columns[:_MOST_COLUMNS]:
        yield partial(_look_up, _Column(column), order)


def _look_up(column: _Column, order: _Column | None, key: Any) -> Any:
    row = operator.index(key)
    return column.cell(order.cell(row) if order else row)


class _Column:
    def __init__(self, column: Any) -> None:
        self._chunks = column.chunks
        self._starts = list(itertools.accumulate(map(len, self._chunks), initial=0))

    def cell(self, row: int) -> Any:
        chunk = bisect.bisect_right(self._starts, row) - 1
        return _plain(self._chunks[chunk], row - self._starts[chunk])


def _plain(cells: Any, at: int) -> Any:
    """A cell's texts and whole numbers, with None for all else."""
    types = sys.modules["pyarrow"].types
    kind = cells.type
    if types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind) or types.is_integer(kind):
        return cells[at].as_py()
    if types.is_struct(kind):
        return {field.name: _plain(cells.field(field.name), at) for field in kind}
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        items = cells.slice(at, 1).flatten()
        return [_plain(items, item) for item in range(min(len(items), _MOST_ITEMS))]
    return None
