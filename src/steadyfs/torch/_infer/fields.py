"""What an index leads to: the tables inside a data set, and the texts and numbers in their rows."""

import contextlib
import itertools
import operator
import pathlib
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from torch.utils import data

from . import arrow_rows, pickled_rows
from .objects import (
    Step,
    as_scalar,
    as_sequence,
    attribute_steps,
    attribute_values,
    indexer_of,
    is_a,
    is_from_pandas,
    loaded_class,
    plain_pandas,
)

#: An index as each layer of a wrapped data set sees it.
Keys = tuple[Any, ...]
Getter = Callable[[Keys], Any]

MOST_FILES = 32  # of one sample, and so also the items of a row
_MOST_OBJECTS = 500
_MOST_FIELDS = 4000
_MOST_COLUMNS = 64
_MOST_KEYS = 64
_MOST_STEPS = 3  # from the data set to a table, and from a row to a field


class Field(NamedTuple):
    """A value that an index leads to."""

    get: Getter
    values: list[Any]  # one for each example

    def then(self, step: Step) -> Field | None:
        """The field one step further on, if that step works for every example."""
        get = self.get
        try:
            values = [step(value) for value in self.values]
        except Exception:
            return None
        return Field(lambda keys: step(get(keys)), values)


def find_tables(layers: list[Any]) -> list[Step]:
    """A look-up for each sequence, column and dict that lies within a few steps of the data set."""
    tables: list[Step] = []
    lists: list[list[Any]] = []
    seen: set[int] = set()
    todo = deque((layer, 0) for layer in reversed(layers))
    while todo and len(seen) < _MOST_OBJECTS:
        value, depth = todo.popleft()
        if id(value) in seen or is_a(value, types.NoneType, str, bytes, int, float, pathlib.PurePath):
            continue
        seen.add(id(value))
        if type(value) is list and value:
            lists.append(value)
        with contextlib.suppress(Exception):  # one odd object must not hide the others
            tables += _tables_of(value)
            if depth < _MOST_STEPS:
                todo += [(item, depth + 1) for item in _contents(value)]
    tables += _repeating_tables(lists)
    return tables


def _repeating_tables(lists: list[list[Any]]) -> Iterator[Step]:
    """A data set may repeat its files: all over again, or each in a row, as for an image with five captions."""
    longest = max(map(len, lists), default=0)
    for items in lists:
        yield partial(_cycled_item, items)
        if MOST_FILES < len(items) < longest and longest % len(items) == 0:
            yield partial(_repeated_item, items, longest)


def _cycled_item(items: list[Any], key: Any) -> Any:
    return items[operator.index(key) % len(items)]


def _repeated_item(items: list[Any], samples: int, key: Any) -> Any:
    repeats = samples // len(items)
    return items[key // repeats]


def _is_pandas_table(value: Any) -> bool:
    return is_a(value, loaded_class("pandas", "DataFrame"), loaded_class("pandas", "Series"))


def _tables_of(value: Any) -> Iterator[Step]:
    yield from arrow_rows.tables_of(value)
    yield from pickled_rows.tables_of(value)
    if _is_pandas_table(value):
        # A new frame has no `attrs`, which pandas would copy for each column.
        frame = loaded_class("pandas", "DataFrame")(plain_pandas(value), copy=False)
        yield from _columns_of(frame)
        value = frame.index
    indexer = indexer_of(value)
    if indexer:
        yield indexer
        if is_a(value, dict):  # as JSON gives numbers back
            yield lambda key: indexer(str(key))


def _columns_of(frame: Any) -> Iterator[Step]:
    """Each column by position, and also by label where the two differ."""
    is_numbered = is_a(frame.index, loaded_class("pandas", "RangeIndex")) and not frame.index.start
    for _, column in itertools.islice(frame.items(), _MOST_COLUMNS):
        if not is_from_pandas(type(column.array)):
            continue
        yield partial(_cell, column.array)
        by_label = None if is_numbered else indexer_of(column)
        if by_label:
            yield by_label


def _cell(cells: Any, key: Any) -> Any:
    return cells[operator.index(key)]


def _contents(value: Any) -> Iterable[Any]:
    """What may be a table, or lead to one. The items of a long container are rows."""
    if is_a(value, dict):
        return dict.values(value) if dict.__len__(value) <= MOST_FILES else ()
    if is_a(value, list, tuple):
        items = as_sequence(value)
        return items if len(items) <= MOST_FILES else ()
    if as_sequence(value) is not None or _is_pandas_table(value) or arrow_rows.is_dataset(value):
        return ()
    return attribute_values(value)


def look_up(keys: list[Field], tables: list[Step]) -> list[Field]:
    """The texts and whole numbers in the row that each key has in each table."""
    rows = (key.then(table) for key in keys[:_MOST_KEYS] for table in tables)
    fields = itertools.chain.from_iterable(map(scalars_in, rows))
    return list(itertools.islice(fields, _MOST_FIELDS))


def scalars_in(field: Field | None, depth: int = 0) -> Iterator[Field]:
    """The texts and whole numbers inside a row."""
    if field is None:
        return
    scalar = field.then(as_scalar)
    if scalar:
        if len(set(map(type, scalar.values))) == 1:
            yield scalar
    elif depth < _MOST_STEPS:
        with contextlib.suppress(Exception):  # one odd row must not hide the others
            for step in _steps_into(field.values[-1]):
                yield from scalars_in(field.then(step), depth + 1)


def _steps_into(row: Any) -> list[Step]:
    """A way to each part of a row. They are taken on other rows too, which may be anything."""
    if is_a(row, dict):
        keys = list(itertools.islice(dict.keys(row), 2 * MOST_FILES))
        if all(type(key) is str or type(key) is int for key in keys):
            return [partial(_by_key, key) for key in keys]
        return [partial(_nth_value, at) for at in range(len(keys))]
    record = loaded_class("numpy", "void")
    if is_a(row, record):
        return [partial(_by_name, record, name) for name in record.dtype.__get__(row).names or ()]
    items = as_sequence(row)
    if items is not None:
        count = min(len(items), MOST_FILES) if getattr(items, "ndim", 1) == 1 else 0
        return [partial(_nth_item, at) for at in range(count)]
    return [] if is_a(row, data.Dataset) else attribute_steps(row)


def _by_key(key: str | int, row: Any) -> Any:
    return dict.get(row, key)


def _by_name(record: Any, name: str, row: Any) -> Any:
    return record.__getitem__(row, name)


def _nth_value(at: int, row: Any) -> Any:
    return list(dict.values(row))[at]


def _nth_item(at: int, row: Any) -> Any:
    return as_sequence(row)[at]
