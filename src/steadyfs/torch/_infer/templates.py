"""How fields and fixed text make up a path."""

import itertools
import operator
import os
import re
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from .fields import Field, Getter

#: Fixed text, or the way to a field.
Part = str | Getter


class _Prefix(NamedTuple):
    """A template for the beginning of each example's path."""

    parts: tuple[Part, ...]
    lengths: tuple[int, ...]


def fit_template(fields: list[Field], paths: list[str]) -> list[Part] | None:
    """Read all the paths from left to right, taking the longest field that fits each, or a shared character."""
    candidates = _candidates(fields, paths)
    whole = tuple(map(len, paths))
    stack = [_Prefix(parts=(), lengths=(0,) * len(paths))]
    tried = set()
    while stack:
        prefix = stack.pop()
        if prefix.lengths == whole:
            has_field = any(map(callable, prefix.parts))
            return _join_fixed_text(prefix.parts) if has_field or len(paths) > 1 else None
        if prefix.lengths not in tried:
            tried.add(prefix.lengths)
            stack += _extensions(prefix, candidates, paths)
    return None


def _candidates(fields: list[Field], paths: list[str]) -> list[Field]:
    """The spellings of fields that occur in every example's path, shortest first."""
    fitting: dict[tuple[str, ...], Field] = {}
    for field in fields:
        is_number = isinstance(field.values[0], int)
        spellings = _number_spellings(field, paths[-1]) if is_number else _text_spellings(field)
        for text in filter(None, spellings):
            if all(value and value in path for value, path in zip(text.values, paths, strict=True)):
                fitting.setdefault(tuple(text.values), text)
    return sorted(fitting.values(), key=lambda text: sum(map(len, text.values)))


def _extensions(prefix: _Prefix, candidates: list[Field], paths: list[str]) -> Iterator[_Prefix]:
    """The prefixes that are one part longer, the best last."""
    following = {path[at : at + 1] for path, at in zip(paths, prefix.lengths, strict=True)}
    if len(following) == 1:
        lengths = tuple(at + 1 for at in prefix.lengths)
        yield _Prefix((*prefix.parts, following.pop()), lengths)
    for text in candidates:
        comes_next = all(map(str.startswith, paths, text.values, prefix.lengths, strict=False))
        if comes_next and _is_plausible(text, paths[0], prefix.lengths[0]):
            lengths = tuple(map(operator.add, prefix.lengths, map(len, text.values), strict=False))
            yield _Prefix((*prefix.parts, text.get), lengths)


def _join_fixed_text(parts: tuple[Part, ...]) -> list[Part]:
    joined: list[Part] = []
    for part in parts:
        if isinstance(part, str) and joined and isinstance(joined[-1], str):
            joined[-1] += part
        else:
            joined.append(part)
    return joined


def _varies(field: Field) -> bool:
    return len(set(field.values)) > 1


def _is_plausible(text: Field, path: str, at: int) -> bool:
    """A short value that is the same in every example may be in the path by chance."""
    if _varies(text):
        return True
    value = text.values[0]
    end = at + len(value)
    neighbours = path[at - 1 : at] + path[end : end + 1]
    continues_value = str.isdigit if value.isdigit() else str.isalnum
    if any(map(continues_value, neighbours)):
        return False
    is_near_the_end = path.replace("\\", "/").count("/", at) <= 1
    return len(value) > 5 or is_near_the_end


def _number_spellings(field: Field, last_path: str) -> Iterator[Field | None]:
    """The ways in which a number may appear in a path."""
    numbers = re.findall(r"\d{1,18}", last_path)
    offsets = [0, 1]
    divisors = []
    # Numbering may start anywhere, and folders may hold a round number of files. One example would fit any such.
    if _varies(field):
        offsets += [int(number) - field.values[-1] for number in numbers]
        divisors = [100, 1000, 10_000]
    widths = [*sorted(set(map(len, numbers)), reverse=True), 1]
    for offset, width in itertools.product(offsets, widths):
        yield field.then(partial(_format_number, offset, 1, width))
    for divisor, width in itertools.product(divisors, widths):
        yield field.then(partial(_format_number, 0, divisor, width))


def _format_number(offset: int, divisor: int, width: int, value: int) -> str:
    return f"{(value + offset) // divisor:0{width}d}"


def _text_spellings(field: Field) -> Iterator[Field | None]:
    """The ways in which a text may appear in a path."""
    name = field.then(os.path.basename)
    for text in filter(None, (field, name)):
        yield text
        yield text.then(_without_extension)
        if _varies(text):  # a mask's name is often the image's with another beginning or end
            head = _shared_start(text.values)
            tail = _shared_start([value[::-1] for value in text.values])
            yield text.then(partial(_trimmed, head, tail))
    yield field.then(str.strip)
    for levels_up in (1, 2):
        yield field.then(partial(_folder_name, levels_up))
    for at in range(3):
        # A line of a list, as in "path label"; a folder named after the start of the name, as in ImageNet or by hash.
        yield field.then(partial(_word, None, at))
        yield field.then(partial(_word, "_", at))
        yield field.then(partial(_hash_digits, 1, at))
        yield field.then(partial(_hash_digits, 2, at))


def _without_extension(value: str) -> str:
    return os.path.splitext(value)[0]


def _trimmed(head: int, tail: int, value: str) -> str:
    return value[head : len(value) - tail]


def _folder_name(levels_up: int, value: str) -> str:
    return value.replace("\\", "/").split("/")[-1 - levels_up]


def _word(separator: str | None, at: int, value: str) -> str:
    return value.split(separator)[at]


def _hash_digits(width: int, at: int, value: str) -> str:
    if len(value) <= 8:
        return ""
    return value[width * at : width * (at + 1)]


def _shared_start(values: list[str]) -> int:
    """How many characters all begin with, up to the end of a word."""
    same = itertools.takewhile(lambda column: len(set(column)) == 1, zip(*values, strict=False))
    return len(re.sub(r"[^\W_]*$", "", "".join(column[0] for column in same)))
