"""The cells in a JSON array, in JSON Lines, or in one object such as COCO's."""

import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import IO, Any

from .._base.text import printable
from .cells import Further, Gap, ListError, excerpt, names_in

#: The first line of JSON, or of a list as Python prints it: brackets alone, numbers, or a quote in the first bracket.
BEGINNING = re.compile(r"""\s*(?:[\[{][\[\]{}\s]*$|\[\d+,[\d,\s]*\]?\s*$|(?:[\[{]|\w*\()[^\])}"']*(?<!\w)["'])""")
_LONGEST_VALUE = 2_000_000_000  # characters
_CHUNK = 1 << 20
_MOST_COLUMNS = 8  # of text, in a row that is an array
_HEAD = 40  # items, one of which must have the column
_OUTLINES = ("segmentation", "keypoints", "bbox")  # COCO's numbers, which would take most of the memory


def cells(start: list[str], rest: IO[str], column: str | None) -> Iterator[str]:
    """`start` holds what was read already: blank lines, and then the first other line or its beginning."""
    items = _items(start, rest, _Parser(column))
    head = list(itertools.islice(items, _HEAD))
    items = itertools.chain(head, items)
    is_alone = len(head) == 1
    example = _first_record(head[0]) if is_alone else next(iter(head), None)
    if not column:
        _refuse_fields(example)
        return map(_plain_cell, items)
    if is_alone and (group := _group(head[0], column)):
        records, column = group
        head = records
        items = iter(records)
    elif head and all(_field(item, column) is None for item in head):
        _refuse_column(example, column)
    usual_keys = {key for item in head if isinstance(item, dict) and _field(item, column) for key in item}
    further = str if len(head) == 1 else Further  # the paths under a lone object's key are each a row
    return (cell for item in items for cell in _row_cells(item, column, usual_keys, further))


def _plain_cell(item: Any) -> str:
    _refuse_fields(item)
    names = names_in(item)
    return names[0] if names else Gap(_shown(item))


def _row_cells(item: Any, column: str, usual_keys: set[str], further: Callable[[str], str]) -> list[str]:
    if names := names_in(_field(item, column)):
        return [names[0], *map(further, names[1:])]
    if isinstance(item, dict):
        others = [value for key, value in item.items() if key not in usual_keys]
    else:
        is_whole_row = isinstance(item, list) and column.isdecimal() and len(item) >= int(column)
        others = [] if is_whole_row else [item]
    return [Gap(_shown(item), list(_strings(others)))]


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _strings(inner)


def _group(item: Any, column: str) -> tuple[list[Any], str] | None:
    """The array whose records have the column, and their key for it: "file_name" or "images.file_name" in COCO."""
    arrays = _arrays_of_records(item)
    prefix, _, key = column.partition(".")
    named = arrays.get(prefix, [])
    if any(_field(record, key) is not None for record in named):
        return named, key
    holders = [name for name, records in arrays.items() if any(_field(row, column) is not None for row in records)]
    if not holders:
        return None
    if len(holders) > 1 or _field(item, column) is not None:
        options = excerpt(" ".join(f"--column {name}.{column}" for name in holders), 300)
        raise ListError(f'has "{printable(column)}" in several places; choose from {options}')
    return arrays[holders[0]], column


def _arrays_of_records(item: Any) -> dict[str, list[Any]]:
    if not isinstance(item, dict):
        return {}
    arrays = {key: value for key, value in item.items() if isinstance(value, list)}
    return {key: array for key, array in arrays.items() if any(isinstance(value, dict) for value in array)}


def _refuse_column(item: Any, column: str) -> None:
    if isinstance(item, str):
        raise ListError("is a JSON array of paths, which has no columns; leave out --column")
    raise ListError(f'has no column "{printable(column)}"; it begins with: {_shown(item)}')


def _refuse_fields(item: Any) -> None:
    if not isinstance(item, dict | list):
        return
    has_many_paths = isinstance(item, list) and sum(isinstance(value, str) for value in item) > _MOST_COLUMNS
    if has_many_paths or len(item) > _HEAD:  # advice to give a column would lead to a few of the paths, or none
        raise ListError(f"holds groups, and not rows; save the paths as one flat array. It begins with: {_shown(item)}")
    raise ListError(f"is JSON with fields; give --column the key or number of the paths in: {_shown(item)}")


def _first_record(item: Any) -> Any:
    arrays = _arrays_of_records(item)
    records = arrays.get("images") or next(iter(arrays.values()), [item])
    return records[0]


def _field(item: Any, column: str) -> Any:
    if isinstance(item, dict):
        if column in item:
            return item[column]
        return next((value for key, value in item.items() if key.casefold() == column.casefold()), None)
    if isinstance(item, list) and column.isdecimal() and 0 < int(column) <= len(item):
        return item[int(column) - 1]
    return None


def _shown(value: Any) -> str:
    pieces = json.JSONEncoder(ensure_ascii=False).iterencode(value)
    return excerpt("".join(itertools.islice(pieces, 200)), 120)


class _Parser:
    def __init__(self, column: str | None) -> None:
        column = (column or "").casefold()
        self._wanted = {column, *column.split(".")}
        self._unwanted = [key for key in _OUTLINES if key not in self._wanted]
        self.decode = json.JSONDecoder(object_pairs_hook=self._record).decode

    def parse(self, text: str, first_line: int) -> Any:
        try:
            return self.decode(text)
        except json.JSONDecodeError as error:
            where = f"line {first_line + error.lineno - 1}, column {error.colno}"
            advice = "If Python printed it, save it with json.dump, or with a path on each line"
            raise ListError(f"is not valid JSON ({error.msg}: {where}). {advice}") from None
        except RecursionError:
            raise ListError("is JSON that is nested too deeply") from None

    def _record(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        record = dict(pairs)
        if len(record) < len(pairs):
            self._refuse_repeats(pairs)
        for key in self._unwanted:
            if isinstance(record.get(key), list):
                del record[key]
        return record

    def _refuse_repeats(self, pairs: list[tuple[str, Any]]) -> None:
        """Only a repeated key's last value would be seen."""
        seen = set()
        for key, value in pairs:
            if key in seen and (key.casefold() in self._wanted or isinstance(value, list)):
                raise ListError(f'has the key "{excerpt(key)}" twice in one object')
            seen.add(key)


def _items(start: list[str], rest: IO[str], parser: _Parser) -> Iterator[Any]:
    first = _first_value(start, rest, parser)
    lines = enumerate(iter(lambda: _line(rest), ""), len(start) + 1)
    others = (parser.parse(line.rstrip(), number) for number, line in lines if line.strip())
    second = list(itertools.islice(others, 1))
    if isinstance(first, list) and not second:
        return iter(first)
    return itertools.chain([first], second, others)


def _first_value(start: list[str], rest: IO[str], parser: _Parser) -> Any:
    text = _line(rest, start[-1])
    try:
        return parser.decode(text)
    except json.JSONDecodeError, RecursionError:  # it goes on in the next lines, or is broken
        text = _extended(text, lambda: rest.read(_CHUNK), until=())
    return parser.parse(text, len(start))


def _line(rest: IO[str], beginning: str = "") -> str:
    return _extended(beginning, lambda: rest.readline(_CHUNK), until=("\n", "\r"))


def _extended(text: str, read: Callable[[], str], until: tuple[str, ...]) -> str:
    chunks = [text]
    length = len(text)
    while not chunks[-1].endswith(until) and (chunk := read()):
        chunks.append(chunk)
        length += len(chunk)
        if length > _LONGEST_VALUE:
            raise ListError("has over 2 GB in one JSON value; save its rows as JSON Lines")
    return "".join(chunks)
