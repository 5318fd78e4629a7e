"""The paths in a JSON array, or in JSON Lines."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import IO, Any

from .._base.text import printable
from .tables import Gap

#: The first line of JSON, or of a list as Python prints it: brackets alone, or a quote within the first bracket.
BEGINNING = re.compile(r"""\s*(?:[\[{][\[\]{}\s]*$|(?:[\[{]|\w*\()[^\])}"']*(?<!\w)["'])""")
_MOST_COLUMNS = 8  # of text, in a row that is an array
_HEAD = 40  # items, one of which must have the column


class JsonError(ValueError):
    """What is wrong with the list, in words that follow its name."""


def paths(start: list[str], rest: IO[str], column: str | None) -> Iterator[str]:
    """`start` holds the lines that were read already. The last of them is the first that is not blank."""
    items = _items(start, rest)
    head = list(itertools.islice(items, _HEAD))
    if head and column and all(_field(item, column) is None for item in head):
        if isinstance(head[0], str):
            raise JsonError("is a JSON array of paths, which has no columns; leave out --column")
        raise JsonError(f'has no column "{printable(column)}"; it begins with: {_shown(head[0])}')
    if head and not column:
        _refuse_groups(head[0])
    for item in itertools.chain(head, items):
        if not column and isinstance(item, dict | list):
            raise JsonError(f"is JSON with fields; give --column the key or number of the paths in: {_shown(item)}")
        value = _field(item, column) if column else item
        for name in value if isinstance(value, list) else [value]:
            if not isinstance(name, str | None):
                raise JsonError(f"has {_shown(name)} where a path should be")
            yield name if name and name.strip() else Gap(_shown(item))


def _refuse_groups(item: Any) -> None:
    """For these, advice to give a column would lead to a few of the paths, or none."""
    values = list(item.values()) if isinstance(item, dict) else item if isinstance(item, list) else []
    has_many_paths = isinstance(item, list) and sum(isinstance(value, str) for value in values) > _MOST_COLUMNS
    holds_records = any(isinstance(value, list) and value and isinstance(value[0], dict) for value in values)
    if has_many_paths or holds_records or len(values) > _HEAD:
        raise JsonError(f"holds groups, and not rows; save the paths as one flat array. It begins with: {_shown(item)}")


def _items(start: list[str], rest: IO[str]) -> Iterator[Any]:
    try:
        first = json.loads(start[-1])
    except json.JSONDecodeError, RecursionError:  # it goes on in the next lines, or is broken
        first = _parse("".join(start) + rest.read(), 1)
    others = (_parse(line.rstrip(), number) for number, line in enumerate(rest, len(start) + 1) if line.strip())
    second = list(itertools.islice(others, 1))
    if isinstance(first, list) and not second:
        return iter(first)
    return itertools.chain([first], second, others)


def _parse(text: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        where = f"line {first_line + error.lineno - 1}, column {error.colno}"
        advice = "If Python printed it, save it with json.dump, or with a path on each line"
        raise JsonError(f"is not valid JSON ({error.msg}: {where}). {advice}") from None
    except RecursionError:
        raise JsonError("is JSON that is nested too deeply") from None


def _field(item: Any, column: str) -> Any:
    if isinstance(item, dict):
        if column in item:
            return item[column]
        return next((value for key, value in item.items() if key.casefold() == column.casefold()), None)
    if isinstance(item, list) and column.isdecimal() and 0 < int(column) <= len(item):
        return item[int(column) - 1]
    return None


def _shown(value: Any) -> str:
    return printable(json.dumps(value, ensure_ascii=False)[:200])
