"""Reading paths from a list or a table, as people and spreadsheets save them.

Where a file could be read in several ways, the source decides: the right way is the one whose first names exist.
"""

import csv
import io
import itertools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import IO

from .._base.text import printable
from .._read.metadata import Metadata, or_missing
from .._runtime import current_runtime
from . import json_lists
from .select import in_root
from .tables import FILE_NAME, SEPARATORS, SUFFIX, Column, Gap, rows

_HEAD = 40  # lines that are looked at to tell how the rest is to be read
_LONGEST_LINE = 1 << 20
_ROWS_SAMPLED = 6
_MOST_COLUMNS = 32  # that are searched for paths
_MOST_PATH_COLUMNS = 8  # a row with more is a list that lacks its line breaks
_MOST_STRAY_SPACES = 40  # names that exist only without the spaces around them, before the source is asked no more
_UTF16_OR_WORKBOOK = (b"\xff\xfe", b"\xfe\xff", b"PK\3\4", b"\xd0\xcf\x11\xe0")
_ONE_A_LINE = "put each on a line of its own, or save them as a JSON array"
_TITLE = re.compile(r"[\s=:]|^\w*(path|file|folder|dir|directory|name|image|class|label|id|url|key)s?$", re.I)


class ListError(ValueError):
    pass


class PathList:
    def __init__(self, name: str, root: str | None, column: str | None, note: Callable[[str], None]) -> None:
        self._name = printable(name)
        self._root = root
        self._column = column and column.strip()
        self._note = note
        self._exists: dict[str, bool] = {}

    def read(self, file: IO[bytes]) -> Iterator[str]:
        start = file.peek(4096) if isinstance(file, io.BufferedReader) else b""
        if start.startswith(_UTF16_OR_WORKBOOK):
            raise ListError(f"{self._name} is UTF-16 or a workbook; save it as UTF-8 text or CSV")
        csv.field_size_limit(_LONGEST_LINE)
        text = io.TextIOWrapper(file, "utf-8-sig", "surrogateescape", newline="")
        try:
            names = self._between_nuls(text) if b"\0" in start and not self._column else self._names(text)
            first = next(names, None)
            if first is None:
                self._note(f"{self._name} holds no paths")
            else:
                yield from itertools.chain([first], names)
        except csv.Error as error:
            raise ListError(f"{self._name} is not a valid table: {error}") from None
        except json_lists.JsonError as error:
            raise ListError(f"{self._name} {error}") from None

    def _lines(self, start: list[str], text: IO[str]) -> Iterator[str]:
        for line in itertools.chain(start, iter(lambda: text.readline(_LONGEST_LINE), "")):
            if len(line) == _LONGEST_LINE:
                raise ListError(f"{self._name} has a line of over a million characters; is it a list of paths?")
            yield line

    def _between_nuls(self, text: IO[str]) -> Iterator[str]:
        rest = ""
        while chunk := text.read(1 << 16):
            *names, rest = (rest + chunk).split("\0")
            if len(rest) > _LONGEST_LINE:
                raise ListError(f"{self._name} has a name of over a million characters; is it a list of paths?")
            yield from filter(None, names)
        yield from filter(None, [rest])

    def _names(self, text: IO[str]) -> Iterator[str]:
        start = [text.readline(_LONGEST_LINE)]
        while start[-1].isspace():
            start.append(text.readline(_LONGEST_LINE))
        if self._begins_json(start[-1]):
            if not start[-1].endswith(("\n", "\r")):
                start[-1] += text.readline()
            return self._paths_from(json_lists.paths(start, text, self._column), may_have_titles=False)
        lines = self._lines(start, text)
        head = _read_head(lines)
        read_cells = self._cell_reader(head)
        return self._paths_from(read_cells(itertools.chain(head, lines)), may_have_titles=True)

    def _begins_json(self, line: str) -> bool:
        """A file's name may begin with a bracket too, and so may the first cell of a tab-separated row."""
        if not json_lists.BEGINNING.match(line) or "\t" in line.strip():
            return False
        return not (SUFFIX.search(line) and self._count_tidied([line]))

    def _paths_from(self, cells: Iterator[str], may_have_titles: bool) -> Iterator[str]:
        first = list(itertools.islice(cells, _HEAD))
        # Lists from Windows have backslashes, and so has JSON with a string on each line.
        # Spaces around a name are nearly always stray.
        spellings: list[Callable[[str], str]] = [str.strip, _tidy, _unescape]
        spell = max(spellings, key=lambda spell: self._count(map(spell, first)))
        titles = self._titles([spell(name) for name in first]) if may_have_titles else 0
        if titles:
            self._note(f"{self._name}: taken as a title, and skipped: {printable(' / '.join(first[:titles]))}")
        checks_left = _MOST_STRAY_SPACES
        for name in itertools.chain(first[titles:], cells):
            if isinstance(name, Gap):
                self._note(f"{self._name}: skipped a row with nothing in that column: {printable(name[:200])}")
            elif not checks_left or name == name.strip():
                yield spell(name)
            elif self._count([name]):
                yield name
            else:
                checks_left -= 1
                yield spell(name)

    def _cell_reader(self, head: list[str]) -> Callable[[Iterable[str]], Iterator[str]]:
        """A reader of the wanted column."""
        if self._column is None:
            spellings = (spell(name) for name in _whole_lines(head) for spell in (str.strip, _tidy))
            if not self._count(spellings):
                self._refuse_table(head)
            return _whole_lines
        if self._column.isdecimal():
            return self._column_by_number(head, self._column)
        return self._column_by_title(head, self._column)

    def _column_by_number(self, head: list[str], number: str) -> Column:
        index = int(number) - 1
        if index < 0:
            raise ListError("columns are numbered from 1")
        candidates = [Column(separator, index, head, self._count_tidied) for separator in SEPARATORS]
        best = max(candidates, key=lambda column: (self._count_tidied(column(head)), column.width > 1))
        if all(isinstance(cell, Gap) for cell in best(head)):
            raise ListError(f"{self._name} has no column {number}")
        if self._count_tidied(best(head)) <= 1:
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
                    raise ListError(f'{self._name} has several columns named "{printable(title)}"; give a number')
                if wanted in titles and (len(row) > 1 or self._is_one_column(head, at)):
                    return Column(separator, titles.index(wanted), head, self._count_tidied, skip=at + 1)
        first_line = head[0].strip() if head else ""
        start = printable(first_line[:200])
        raise ListError(f'{self._name} has no column named "{printable(title)}"; it begins with: {start}')

    def _is_one_column(self, head: list[str], at: int) -> bool:
        return bool(self._count_tidied(_whole_lines(head[at + 1 :])))

    def _refuse_table(self, head: list[str]) -> None:
        self._refuse_lookalike(head)
        for separator in SEPARATORS:
            if columns := self._path_columns(head, separator):
                options = " ".join(f"--column {at + 1}" for at in columns)
                if len(columns) > _MOST_PATH_COLUMNS:
                    raise ListError(f"{self._name} has many paths on a line; {_ONE_A_LINE}")
                raise ListError(f"{self._name} is a table; its paths seem to be in {options}")

    def _refuse_lookalike(self, head: list[str]) -> None:
        """What only looks like a table: any one column would hold a few of its paths."""
        if any(map(self._begins_json, head)):
            raise ListError(f"{self._name} has other text above its JSON; remove that")
        for separator in SEPARATORS:
            wide = [row[:_MOST_COLUMNS] for row in rows(head, separator) if len(row) > 2]
            found = list(filter(None, map(self._likely_paths, wide[:_ROWS_SAMPLED])))
            # Two paths in the only row may be an image and its mask.
            if len(found) == 1 and len(found[0]) > 2 and self._count_tidied(found[0]):
                raise ListError(f"{self._name} has all its paths on one line; {_ONE_A_LINE}")

    def _likely_paths(self, cells: list[str]) -> list[str]:
        if files := list(filter(SUFFIX.search, cells)):
            return files
        self._count_tidied(cells)
        return [cell for cell in cells if self._exists[_tidy(cell)]]

    def _path_columns(self, head: list[str], separator: str) -> list[int]:
        width = max(map(len, rows(head, separator)), default=0)
        if width <= 1:
            return []
        found: dict[int, list[str]] = {}
        for index in range(min(width, _MOST_COLUMNS)):
            column = Column(separator, index, head, self._count_tidied)
            cells = list(itertools.islice(column(head), _ROWS_SAMPLED))
            if self._count_tidied(cells):
                found[index] = cells
        # A label is often the name of a folder.
        with_suffixes = [index for index, cells in found.items() if any(map(SUFFIX.search, cells))]
        return with_suffixes or list(found)[:1]

    def _titles(self, names: list[str]) -> int:
        """How many of the first names neither exist nor look like those that do."""
        self._count(names)
        real = [name for name in names if self._exists[name]]
        suffixes = {_suffix(name) for name in real} - {""}

        def is_title(name: str) -> bool:
            if not real or self._exists[name] or FILE_NAME.search(name) or _suffix(name) in suffixes:
                return False
            return bool(suffixes or _TITLE.search(name))  # among folders, a bare word may be one that is missing

        return len(list(itertools.takewhile(is_title, names)))

    def _count_tidied(self, names: Iterable[str]) -> int:
        return self._count(map(_tidy, names))

    def _count(self, names: Iterable[str]) -> int:
        """How many of these exist."""
        names = list(names)
        self._exists |= {name: False for name in names if not name or "\0" in name}
        new = dict.fromkeys(name for name in names if name not in self._exists)
        asked = Metadata(current_runtime().reader).infos(in_root(name, self._root) for name in new)
        for name, (_, task) in zip(new, asked, strict=True):
            try:
                self._exists[name] = or_missing(task) is not None
            except PermissionError:
                self._exists[name] = True
        return sum(self._exists[name] for name in names)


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


def _unescape(name: str) -> str:
    try:
        return str(json.loads(f'"{name.strip()}"'))
    except json.JSONDecodeError:
        return name.strip()


def _tidy(name: str) -> str:
    return name.strip().replace("\\", "/")


def _suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()
