"""The cells of a list that is text: lines, names between NULs, a table or JSON.

Where a file could be read in several ways, the source decides: the right way is the one whose first names exist.
"""

import csv
import io
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import IO

from .._base.text import printable
from . import json_lists
from .cells import Cells, Gap, ListError, excerpt, tidy
from .places import Places
from .tables import SEPARATORS, SUFFIX, Column, rows

_HEAD = 40  # lines that are looked at to tell how the rest is to be read
_LONGEST_LINE = 1 << 20
_ROWS_SAMPLED = 6
_MOST_COLUMNS = 32  # that are searched for paths
_MOST_PATH_COLUMNS = 8  # a row with more is a list that lacks its line breaks
_ONE_A_LINE = "put each on a line of its own, or save them as a JSON array"


class TextList:
    def __init__(self, column: str | None, places: Places) -> None:
        self._column = column
        self._places = places

    def cells(self, file: io.BufferedReader) -> Cells:
        csv.field_size_limit(_LONGEST_LINE)
        has_nuls = b"\0" in file.peek()
        text = io.TextIOWrapper(file, "utf-8-sig", "surrogateescape", newline="")
        if has_nuls and not self._column:
            return Cells(_between_nuls(text), is_literal=True)
        start = [text.readline(_LONGEST_LINE)]
        while start[-1].isspace():
            start.append(text.readline(_LONGEST_LINE))
        if self._begins_json(start[-1]):
            return Cells(json_lists.cells(start, text, self._column))
        lines = _lines(start, text)
        head = _read_head(lines)
        read_cells = self._cell_reader(head)
        return Cells(read_cells(itertools.chain(head, lines)), may_have_titles=True)

    def _begins_json(self, line: str) -> bool:
        """A file's name may begin with a bracket too, and so may the first cell of a tab-separated row."""
        if not json_lists.BEGINNING.match(line) or "\t" in line.strip():
            return False
        return not (SUFFIX.search(line) and self._count([line]))

    def _cell_reader(self, head: list[str]) -> Callable[[Iterable[str]], Iterator[str]]:
        """A reader of the wanted column."""
        if self._column is None:
            spellings = (spell(name) for name in _whole_lines(head) for spell in (str.strip, tidy))
            if not self._places.count(spellings):
                self._refuse_table(head)
            return _whole_lines
        if not head:
            raise ListError("is empty")
        if self._column.isdecimal():
            return self._column_by_number(head, self._column)
        return self._column_by_title(head, self._column)

    def _column_by_number(self, head: list[str], number: str) -> Column:
        index = int(number) - 1
        if index < 0:
            raise ListError("has no column 0; columns are numbered from 1")
        candidates = [Column(separator, index, head, self._count) for separator in SEPARATORS]
        best = max(candidates, key=lambda column: (self._count(column(head)), column.width > 1))
        if all(isinstance(cell, Gap) for cell in best(head)):
            raise ListError(f"has no column {number}")
        if self._count(best(head)) <= 1:
            self._refuse_lookalike(head)
        return best

    def _column_by_title(self, head: list[str], title: str) -> Column:
        wanted = title.casefold()
        # Row by row, since a caption further down may hold the same word between commas.
        tables = [list(rows(head, separator)) for separator in SEPARATORS]
        for at, readings in enumerate(itertools.zip_longest(*tables, fillvalue=list[str]())):
            for separator, row in zip(SEPARATORS, readings, strict=True):
                titles = [cell.strip().removeprefix("# ").casefold() for cell in row]
                if titles.count(wanted) > 1:
                    raise ListError(f'has several columns named "{printable(title)}"; give a number')
                if wanted in titles and (len(row) > 1 or self._is_one_column(head, at)):
                    return Column(separator, titles.index(wanted), head, self._count, skip=at + 1)
        self._refuse_lookalike(head)
        raise ListError(f'has no column named "{printable(title)}"; it begins with: {excerpt(head[0])}')

    def _is_one_column(self, head: list[str], at: int) -> bool:
        return bool(self._count(_whole_lines(head[at + 1 :])))

    def _refuse_table(self, head: list[str]) -> None:
        self._refuse_lookalike(head)
        for separator in SEPARATORS:
            if columns := self._path_columns(head, separator):
                options = " ".join(f"--column {at + 1}" for at in columns)
                if len(columns) > _MOST_PATH_COLUMNS:
                    raise ListError(f"has many paths on a line; {_ONE_A_LINE}")
                raise ListError(f"is a table; its paths seem to be in {options}")

    def _refuse_lookalike(self, head: list[str]) -> None:
        """What only looks like a table: any one column would hold a few of its paths."""
        if any(map(self._begins_json, head)):
            raise ListError("has other text above its JSON; remove that")
        for separator in SEPARATORS:
            wide = [row[:_MOST_COLUMNS] for row in rows(head, separator) if len(row) > 2]
            found = list(filter(None, map(self._likely_paths, wide[:_ROWS_SAMPLED])))
            # Two paths in the only row may be an image and its mask.
            if len(found) == 1 and len(found[0]) > 2 and self._count(found[0]):
                raise ListError(f"has all its paths on one line; {_ONE_A_LINE}")

    def _likely_paths(self, cells: list[str]) -> list[str]:
        if files := list(filter(SUFFIX.search, cells)):
            return files
        return self._places.existing(map(tidy, cells))

    def _path_columns(self, head: list[str], separator: str) -> list[int]:
        width = max(map(len, rows(head, separator)), default=0)
        if width <= 1:
            return []
        found: dict[int, list[str]] = {}
        for index in range(min(width, _MOST_COLUMNS)):
            column = Column(separator, index, head, self._count)
            cells = list(itertools.islice(column(head), _ROWS_SAMPLED))
            if self._count(cells):
                found[index] = cells
        # A label is often the name of a folder.
        with_suffixes = [index for index, cells in found.items() if any(map(SUFFIX.search, cells))]
        return with_suffixes or list(found)[:1]

    def _count(self, names: Iterable[str]) -> int:
        return self._places.count(map(tidy, names))


def _lines(start: list[str], text: IO[str]) -> Iterator[str]:
    for line in itertools.chain(start, iter(lambda: text.readline(_LONGEST_LINE), "")):
        if len(line) == _LONGEST_LINE:
            raise ListError("has a line of over a million characters; is it a list of paths?")
        yield line


def _between_nuls(text: IO[str]) -> Iterator[str]:
    rest = ""
    while chunk := text.read(1 << 16):
        *names, rest = (rest + chunk).split("\0")
        if len(rest) > _LONGEST_LINE:
            raise ListError("has a name of over a million characters; is it a list of paths?")
        yield from filter(None, names)
    yield from filter(None, [rest])


def _read_head(lines: Iterator[str]) -> list[str]:
    """The first lines, without blank ones at the start, and with one for each later run of them."""
    head: list[str] = []
    for line in lines:
        if line.strip() or (head and head[-1].strip()):
            head.append(line)
        if len(head) == _HEAD:
            break
    return head


def _whole_lines(lines: Iterable[str]) -> Iterator[str]:
    for line in lines:
        name = line.rstrip("\r\n")
        if name.strip(' \t,;"') and not name.startswith("# "):
            quoted = re.fullmatch(r'\s*"((?:[^"]|"")*)"\s*', name)  # as a spreadsheet writes a name with a comma
            yield quoted[1].replace('""', '"') if quoted else name
