"""Finding the list that a path was taken from, among the variables of the calls under way, without running code."""

import gc
import itertools
import os
import pathlib
import sys
import types
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from .names import Names, kind_of, stem_of

_MOST_FRAMES = 16
_MOST_OBJECTS = 600
_MOST_STEPS = 3  # from a variable to a list
_SMALL = 64  # items of a container that may lead to a list
_MOST_FIELDS = 8
_CONTAINERS = (list, tuple, dict, set, frozenset, deque)
_DEAD_ENDS = (type, types.ModuleType, types.FunctionType, types.CodeType, str, bytes, int, float, types.NoneType)


class Column(Names):
    """The texts in a list, or those in one field of its rows."""

    def __init__(self, rows: list[Any] | tuple[Any, ...], field: Any) -> None:
        self.rows = rows
        self._field = field  # a position, a key, or None for the row itself

    def __len__(self) -> int:
        return len(self.rows)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Column) and other.rows is self.rows and other._field == self._field

    def __hash__(self) -> int:
        return id(self.rows)

    def at(self, position: int) -> str:
        try:
            row = self.rows[position]
            if self._field is not None:
                row = dict.get(row, self._field) if type(row) is dict else _items_of(row)[self._field]
        except LookupError, TypeError:  # the program has changed it
            return ""
        return _text_of(row)


class Found(NamedTuple):
    column: Column
    position: int


def find(path: str, most_rows: int) -> Iterator[Found]:
    """Each list that has the path, or its end, among its first rows."""
    kind, stem = kind_of(path), stem_of(path)
    for rows in _lists_in_reach():
        for column in _columns_of(rows):
            if kind_of(column.at(0)) not in (kind, "") and not kind_of(column.at(len(rows) - 1)):
                continue
            for position in range(min(len(rows), most_rows)):
                text = column.at(position)
                if text == stem or (stem in text and path.endswith(text)):
                    yield Found(column, position)
                    break


def _lists_in_reach() -> Iterator[list[Any] | tuple[Any, ...]]:
    todo = deque((value, 0) for frame in _frames() for value in list(frame.f_locals.values()))
    seen: set[int] = set()
    while todo and len(seen) < _MOST_OBJECTS:
        value, steps = todo.popleft()
        kind = type(value)
        if id(value) in seen or issubclass(kind, _DEAD_ENDS):
            continue
        seen.add(id(value))
        if (kind is list or kind is tuple) and len(value) > 2:
            yield value
        if kind is types.GeneratorType:  # a pipeline's list is in the first of a chain of them
            todo.extendleft((inner, steps) for inner in gc.get_referents(value))
        elif steps < _MOST_STEPS and not _is_large(value):
            todo.extend((inner, steps + 1) for inner in gc.get_referents(value))


def _frames() -> Iterator[types.FrameType]:
    frame: types.FrameType | None = sys._getframe()
    count = 0
    while frame and count < _MOST_FRAMES:
        if not str(frame.f_globals.get("__name__")).startswith("steadyfs."):
            count += 1
            yield frame
        frame = frame.f_back


def _is_large(value: Any) -> bool:
    return any(issubclass(type(value), base) and base.__len__(value) > _SMALL for base in _CONTAINERS)


def _columns_of(rows: list[Any] | tuple[Any, ...]) -> list[Column]:
    first = rows[0]
    fields: list[Any] = [None]
    if type(first) is dict:
        fields = [key for key in itertools.islice(first, _MOST_FIELDS) if type(key) is str]
    elif issubclass(type(first), list | tuple):
        fields = list(range(min(len(_items_of(first)), _MOST_FIELDS)))
    return [column for field in fields if (column := Column(rows, field)).at(0)]


def _items_of(row: Any) -> list[Any]:
    base: Any = list if issubclass(type(row), list) else tuple
    return list(itertools.islice(base.__iter__(row), _MOST_FIELDS))


def _text_of(value: Any) -> str:
    kind = type(value)
    if kind is str:
        return str(value)
    return os.fspath(value) if kind is pathlib.PosixPath or kind is pathlib.WindowsPath else ""
