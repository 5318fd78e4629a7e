"""What the reader of each list format gives: the cells that should hold paths."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

from .._base.text import printable, redact


class ListError(ValueError):
    """What is wrong with a list. The readers word it to follow the list's name, which `PathList` puts in front."""


class Cells(NamedTuple):
    values: Iterator[str]
    may_have_titles: bool = False
    is_literal: bool = False  # so that spaces and backslashes are part of the names


class Gap(str):
    """Stands for a row that has nothing in the wanted column. Its text describes the row."""

    strays: Sequence[str]  # the row's other values, if its path may have ended up among them

    def __new__(cls, row: str, strays: Sequence[str] = ()) -> Self:
        gap = super().__new__(cls, row)
        gap.strays = strays
        return gap


class Further(str):
    """A path in the same row as the one before it."""


def as_name(value: object) -> str:
    """A typed value as a path or an id. It is empty for a null."""
    if value is None:
        return ""
    if isinstance(value, str):
        return value if value.strip() else ""
    if type(value) is int:
        return str(value)
    raise ListError(f"has a value of type {type(value).__name__} where a path should be")


def names_in(value: object) -> list[str]:
    """A typed field holds a path or an array of them."""
    values = value if isinstance(value, list) else [value]
    return list(filter(None, map(as_name, values)))


def tidy(name: str) -> str:
    return name.strip().replace("\\", "/")


def excerpt(text: str, length: int = 80) -> str:
    text = redact(text).strip()
    return printable(text[:length]) + ("..." if len(text) > length else "")
