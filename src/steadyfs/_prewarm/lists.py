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
from .._read import process, tree
from . import json_lists
from .select import in_root
from .tables import FILE_NAME, SEPARATORS, SUFFIX, Column, Gap, rows

_HEAD = 40  # lines that are looked at to tell how the rest is to be read
_LONGEST_LINE = 1 << 20
_MOST_COLUMNS = 32  # that are searched for paths
_MOST_PATH_COLUMNS = 8  # a row with more is a list that lacks its line breaks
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
        self._known: dict[str, bool] = {}

    def read(self, file: IO[bytes]) -> Iterator[str]:
        start = file.peek(4096) if isinstance(file, io.BufferedReader) else b""
        if start.startswith((b"\xff\xfe", b"\xfe\xff", b"PK\3\4", b"\xd0\xcf\x11\xe0")):
            raise ListError(f"{self._name} is UTF-16 or a workbook; save it as UTF-8 text or CSV")
        csv.field_size_limit(_LONGEST_LINE)
        text = io.TextIOWrapper(file, "utf-8-sig", "surrogateescape", newline="")
        try:
            names = self._between_nuls(text) if b"\0" in start and not self._column else self._names(text)
            if (first := next(names, None)) is None:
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
            return self._spelled(json_lists.paths(start, text, self._column), may_have_titles=False)
        lines = self._lines(start, text)
        head: list[str] = []
        while len(head) < _HEAD and (line := next(lines, None)) is not None:
            head += [line] * bool(line.strip() or (head and head[-1].strip()))
        return self._spelled(self._cells(head)(itertools.chain(head, lines)), may_have_titles=True)

    def _begins_json(self, line: str) -> bool:
        """A file's name may begin with a bracket too, and so may the first cell of a tab-separated row."""
        if not json_lists.BEGINNING.match(line) or "\t" in line.strip():
            return False
        return not (SUFFIX.search(line) and self._count_tidied([line]))

    def _spelled(self, cells: Iterator[str], may_have_titles: bool) -> Iterator[str]:
        first = list(itertools.islice(cells, _HEAD))
        # Lists from Windows have backslashes, and so has JSON with a string on each line.
        # Spaces around a name are nearly always stray.
        spellings: list[Callable[[str], str]] = [str.strip, _tidy, _unescape]
        spell = max(spellings, key=lambda spell: self._count(map(spell, first)))
        titles = self._titles([spell(name) for name in first]) if may_have_titles else 0
        if titles:
            self._note(f"{self._name}: taken as a title, and skipped: {printable(' / '.join(first[:titles]))}")
        doubts = _HEAD
        for name in itertools.chain(first[titles:], cells):
            if isinstance(name, Gap):
                self._note(f"{self._name}: skipped a row with nothing in that column: {printable(name[:200])}")
            elif doubts and name != name.strip():
                exact = self._count([name])
                doubts -= not exact
                yield name if exact else spell(name)
            else:
                yield spell(name)

    def _cells(self, head: list[str]) -> Callable[[Iterable[str]], Iterator[str]]:
        """A reader of the wanted column."""
        column = self._column
        if column is None:
            if not self._count(spell(name) for name in _whole_lines(head) for spell in (str.strip, _tidy)):
                self._refuse_table(head)
            return _whole_lines
        if column.isdecimal():
            if not int(column):
                raise ListError("columns are numbered from 1")
            readers = [Column(separator, int(column) - 1, head, self._count_tidied) for separator in SEPARATORS]
            reader = max(readers, key=lambda reader: (self._count_tidied(reader(head)), reader.width > 1))
            if all(isinstance(cell, Gap) for cell in reader(head)):
                raise ListError(f"{self._name} has no column {column}")
            if self._count_tidied(reader(head)) <= 1:
                self._refuse_lookalike(head)
            return reader
        # Row by row, since a caption further down may hold the same word between commas.
        tables = [list(rows(head, separator)) for separator in SEPARATORS]
        for at, readings in enumerate(itertools.zip_longest(*tables, fillvalue=list[str]())):
            for separator, row in zip(SEPARATORS, readings, strict=True):
                names = [cell.strip().removeprefix("# ").casefold() for cell in row]
                if names.count(column.casefold()) > 1:
                    raise ListError(f'{self._name} has several columns named "{printable(column)}"; give a number')
                if column.casefold() in names and (len(row) > 1 or self._is_one_column(head, at)):
                    return Column(separator, names.index(column.casefold()), head, self._count_tidied, skip=at + 1)
        start = printable(next((line.strip() for line in head), "")[:200])
        raise ListError(f'{self._name} has no column named "{printable(column)}"; it begins with: {start}')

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
            found = list(filter(None, map(self._likely_paths, wide[:6])))
            # Two paths in the only row may be an image and its mask.
            if len(found) == 1 and len(found[0]) > 2 and self._count_tidied(found[0]):
                raise ListError(f"{self._name} has all its paths on one line; {_ONE_A_LINE}")

    def _likely_paths(self, cells: list[str]) -> list[str]:
        if files := list(filter(SUFFIX.search, cells)):
            return files
        self._count_tidied(cells)
        return [cell for cell in cells if self._known[_tidy(cell)]]

    def _path_columns(self, head: list[str], separator: str) -> list[int]:
        width = max(map(len, rows(head, separator)), default=0)
        found: dict[int, list[str]] = {}
        for at in range(min(width, _MOST_COLUMNS) if width > 1 else 0):
            cells = list(itertools.islice(Column(separator, at, head, self._count_tidied)(head), 6))
            if self._count_tidied(cells):
                found[at] = cells
        # A label is often the name of a folder.
        return [at for at, cells in found.items() if any(map(SUFFIX.search, cells))] or list(found)[:1]

    def _titles(self, names: list[str]) -> int:
        """How many of the first names neither exist nor look like those that do."""
        self._count(names)
        real = [name for name in names if self._known[name]]
        suffixes = {_suffix(name) for name in real} - {""}

        def is_title(name: str) -> bool:
            if not real or self._known[name] or FILE_NAME.search(name) or _suffix(name) in suffixes:
                return False
            return bool(suffixes or _TITLE.search(name))  # among folders, a bare word may be one that is missing

        return len(list(itertools.takewhile(is_title, names)))

    def _count_tidied(self, names: Iterable[str]) -> int:
        return self._count(map(_tidy, names))

    def _count(self, names: Iterable[str]) -> int:
        """How many of these exist."""
        names, locate = list(names), process.current().router.locate
        self._known |= {name: False for name in names if not name or "\0" in name}
        new = dict.fromkeys(name for name in names if name not in self._known)
        for name, pending in tree.ahead(new, lambda name: tree.ask_info(locate(in_root(name, self._root)))):
            try:
                self._known[name] = tree.or_missing(pending) is not None
            except PermissionError:
                self._known[name] = True
        return sum(self._known[name] for name in names)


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
