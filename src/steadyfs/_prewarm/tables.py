"""One column of a table whose cells may or may not be quoted."""

import csv
import itertools
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from .cells import Gap, excerpt

SPACES = " "
SEPARATORS = (",", ";", "\t", "|", SPACES)
FILE_NAME = re.compile(r"^\S*\.[a-zA-Z]\w{0,7}$")
SUFFIX = re.compile(r"\.[a-zA-Z]\w{0,7}\s*$")
_LINES_CHECKED = 40  # of one quoted cell

#: How many of these names exist.
Count = Callable[[Iterable[str]], int]


class _Quoted(NamedTuple):
    """A row as it is if its quotes are a writer's, and the lines that it then takes up."""

    cells: list[str] | None  # None if no writer would have quoted like this
    lines: list[str]
    is_closed: bool


class Column:
    """Called with a table's lines, it gives the cells at `index`. `head` is the table's first lines."""

    def __init__(self, separator: str, index: int, head: list[str], count: Count, skip: int = 0) -> None:
        self._separator = separator
        self._index = index
        self._count = count
        self._skip = skip
        widths = [len(row) for row in rows(head, separator) if len(row) > 1]
        self.width = min(widths[len(widths) // 4 :], default=1)  # leaving out a title

    def __call__(self, lines: Iterable[str]) -> Iterator[str]:
        table = rows(lines, self._separator, self._hides_a_path, whole=not isinstance(lines, list))
        for row in itertools.islice(table, self._skip, None):
            if self._separator == SPACES and len(row) > self.width > self._index:
                yield self._path_with_spaces(row)
            elif len(row) > self._index and row[self._index].strip():
                yield row[self._index]
            elif any(map(str.strip, row)):
                yield Gap(self._separator.join(row), self._strays(row))

    def _strays(self, row: list[str]) -> list[str]:
        """A short row may have another separator, as when two lists were joined."""
        if len(row) > self._index:
            return []
        line = self._separator.join(row)
        return [cell for separator in SEPARATORS for cell in line.split(separator)]

    def _path_with_spaces(self, row: list[str]) -> str:
        surplus = len(row) - self.width
        words = row[self._index : self._index + surplus + 1]
        # Rows may also differ in their number of labels. Then the path ends with its suffix.
        ends = [end for end, word in enumerate(words, 1) if FILE_NAME.search(word)]
        return " ".join(words[: ends[-1]] if ends else words)

    def _hides_a_path(self, cells: list[str], lines: list[str]) -> bool:
        """One caption may open a quote and a later one end with one, so that the rows between look like one cell."""
        if len(lines) == 1 and len(cells) >= self.width:
            return False
        wanted = cells[self._index : self._index + 1]
        shown = cells if len(cells) <= self.width else wanted
        plain_rows = (_unquoted(line, self._separator) for line in lines[:_LINES_CHECKED])
        plain_cells = (row[self._index] for row in plain_rows if len(row) > self._index)
        hidden = [cell for cell in plain_cells if cell not in shown]
        if any(map(SUFFIX.search, wanted)):  # saves a round trip for each line of each caption
            hidden = list(filter(SUFFIX.search, hidden))
        return bool(hidden and self._count(hidden))


def rows(
    lines: Iterable[str],
    separator: str,
    hides_a_path: Callable[[list[str], list[str]], bool] = lambda cells, lines: False,
    whole: bool = False,
) -> Iterator[list[str]]:
    """Each row's cells. `whole` says that the lines go on to the end of the file."""
    if separator == SPACES:
        lines = (re.sub(r"^[ \t]+|[ \t]+(?=[\r\n]*$)", "", line) for line in lines)
    unread = iter(lines)
    put_back: deque[str] = deque()

    def next_line() -> str | None:
        return put_back.popleft() if put_back else next(unread, None)

    for line in iter(next_line, None):
        if '"' in line:
            quoted = _quoted(itertools.chain([line], iter(next_line, None)), separator)
            if quoted.cells is not None:
                if whole and not quoted.is_closed:
                    raise csv.Error(f"a quote is never closed, in the row that begins with {excerpt(line)}")
                if not hides_a_path(quoted.cells, quoted.lines):
                    yield quoted.cells
                    continue
            put_back.extendleft(reversed(quoted.lines[1:]))
        yield _unquoted(line, separator)


def _quoted(lines: Iterator[str], separator: str) -> _Quoted:
    taken: list[str] = []
    is_closed = True

    def watched() -> Iterator[str]:
        nonlocal is_closed
        for line in lines:
            taken.append(line)
            yield re.sub(r'" +(?=[\r\n]*$)', '"', line)
        is_closed = False

    # Tab-separated files are often written without quoting, so a caption may open a quote that it never closes.
    may_be_unquoted = separator == "\t"
    try:
        cells = next(csv.reader(watched(), delimiter=separator, skipinitialspace=True, strict=may_be_unquoted))
    except csv.Error:
        if not may_be_unquoted:
            raise
        return _Quoted(None, taken, is_closed)
    return _Quoted(cells, taken, is_closed)


def _unquoted(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True, quoting=csv.QUOTE_NONE))
    if '"' not in line:
        return cells
    return list(map(_without_outer_quotes, cells))


def _without_outer_quotes(cell: str) -> str:
    is_quoted = len(cell) > 1 and cell[0] == cell[-1] == '"'
    return cell[1:-1] if is_quoted else cell
