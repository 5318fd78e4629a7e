"""Reading paths from a list or a table, as people and spreadsheets save them.

Where a file could be read in several ways, the source decides: the right way is the one whose first names exist.
"""

import csv
import io
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

from .._base.text import printable
from .._read import process, tree
from .select import in_root

_HEAD = 40  # lines that are looked at to tell how the rest is to be read
_LONGEST_LINE = 1 << 20
_SPACES = " "
_SEPARATORS = (",", ";", "\t", "|", _SPACES)
_FILE_NAME = re.compile(r"^\S*\.[a-zA-Z]\w{0,7}$")
_TITLE = re.compile(r"[\s=:]|^\w*(path|file|folder|dir|directory|name|image|class|label|id|url|key)s?$", re.I)


class ListError(ValueError):
    pass


class _Gap(str):
    """A row that has cells, but none in the wanted column."""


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
            names = self._between_nuls(text) if b"\0" in start and not self._column else self._names(self._lines(text))
            if (first := next(names, None)) is None:
                self._note(f"{self._name} holds no paths")
            else:
                yield from itertools.chain([first], names)
        except csv.Error as error:
            raise ListError(f"{self._name} is not a valid table: {error}") from None

    def _lines(self, text: IO[str]) -> Iterator[str]:
        while line := text.readline(_LONGEST_LINE):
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

    def _names(self, lines: Iterator[str]) -> Iterator[str]:
        head: list[str] = []
        while len(head) < _HEAD and (line := next(lines, None)) is not None:
            head += [line] * bool(line.strip() or (head and head[-1].strip()))
        cells = self._cells(head)(itertools.chain(head, lines))
        first = list(itertools.islice(cells, _HEAD))
        # Lists from Windows have backslashes. Spaces around a name are nearly always stray.
        spellings: list[Callable[[str], str]] = [str.strip, _tidy]
        spell = max(spellings, key=lambda spell: self._count(map(spell, first)))
        titles = self._titles([spell(name) for name in first])
        if titles:
            self._note(f"{self._name}: taken as a title, and skipped: {printable(' / '.join(first[:titles]))}")
        doubts = _HEAD
        for name in itertools.chain(first[titles:], cells):
            if isinstance(name, _Gap):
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
            readers = [_Column(separator, int(column) - 1, head) for separator in _SEPARATORS]
            reader = max(readers, key=lambda reader: (self._count(map(_tidy, reader(head))), reader.width > 1))
            if all(isinstance(cell, _Gap) for cell in reader(head)):
                raise ListError(f"{self._name} has no column {column}")
            return reader
        for separator in _SEPARATORS:
            for at, row in enumerate(_rows(head, separator)):
                names = [cell.strip().removeprefix("# ").casefold() for cell in row]
                if names.count(column.casefold()) > 1:
                    raise ListError(f'{self._name} has several columns named "{printable(column)}"; give a number')
                if column.casefold() in names and (len(row) > 1 or self._is_one_column(head, at)):
                    return _Column(separator, names.index(column.casefold()), head, skip=at + 1)
        start = printable(next((line.strip() for line in head), "")[:200])
        raise ListError(f'{self._name} has no column named "{printable(column)}"; it begins with: {start}')

    def _is_one_column(self, head: list[str], at: int) -> bool:
        return bool(self._count(map(_tidy, _whole_lines(head[at + 1 :]))))

    def _refuse_table(self, head: list[str]) -> None:
        for separator, at in itertools.product(_SEPARATORS, range(8)):
            reader = _Column(separator, at, head)
            if reader.width > max(at, 1) and self._count(map(_tidy, itertools.islice(reader(head), 6))):
                raise ListError(f"{self._name} is a table; its paths seem to be in --column {at + 1}")

    def _titles(self, names: list[str]) -> int:
        """How many of the first names neither exist nor look like those that do."""
        self._count(names)
        real = [name for name in names if self._known[name]]
        suffixes = {_suffix(name) for name in real} - {""}

        def is_title(name: str) -> bool:
            if not real or self._known[name] or _FILE_NAME.search(name) or _suffix(name) in suffixes:
                return False
            return bool(suffixes or _TITLE.search(name))  # among folders, a bare word may be one that is missing

        return len(list(itertools.takewhile(is_title, names)))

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


class _Column:
    def __init__(self, separator: str, at: int, head: list[str], skip: int = 0) -> None:
        self._separator, self._at, self._skip = separator, at, skip
        widths = [len(row) for row in _rows(head, separator) if len(row) > 1]
        self.width = min(widths[len(widths) // 4 :], default=1)  # leaving out a title

    def __call__(self, lines: Iterable[str]) -> Iterator[str]:
        for row in itertools.islice(_rows(lines, self._separator, whole=not isinstance(lines, list)), self._skip, None):
            if self._separator == _SPACES and len(row) > self.width > self._at:  # spaces within the path
                words = row[self._at :][: len(row) - self.width + 1]
                # Rows may also differ in their number of labels. Then the path ends with its suffix.
                last = max((at for at, word in enumerate(words) if _FILE_NAME.search(word)), default=len(words))
                yield " ".join(words[: last + 1])
            elif len(row) > self._at and row[self._at].strip():
                yield row[self._at]
            elif any(map(str.strip, row)):
                yield _Gap(self._separator.join(row))


def _rows(lines: Iterable[str], separator: str, whole: bool = False) -> Iterator[list[str]]:
    if separator == _SPACES:
        lines = (re.sub(r"^[ \t]+|[ \t]+(?=[\r\n]*$)", "", line) for line in lines)
    # Tab-separated files are mostly written without quoting, so a caption may open a quote that it never closes.
    quoting: Any = csv.QUOTE_NONE if separator == "\t" else csv.QUOTE_MINIMAL
    ended: list[bool] = []

    def watched() -> Iterator[str]:
        yield from lines
        ended.append(True)

    for row in csv.reader(watched(), delimiter=separator, skipinitialspace=True, quoting=quoting):
        if separator == "\t":
            row = [cell[1:-1] if len(cell) > 1 and cell[0] == cell[-1] == '"' else cell for cell in row]
        elif whole and ended:  # the file ran out within the row
            raise csv.Error(f"a quote is never closed, in the row that begins with {printable(row[0][:100])}")
        yield row


def _whole_lines(lines: Iterable[str]) -> Iterator[str]:
    for line in lines:
        name = line.rstrip("\r\n")
        if name.strip(' \t,;"') and not name.startswith("# "):
            quoted = re.fullmatch(r'\s*"((?:[^"]|"")*)"\s*', name)  # as a spreadsheet writes a name with a comma
            yield quoted[1].replace('""', '"') if quoted else name


def _tidy(name: str) -> str:
    return name.strip().replace("\\", "/")


def _suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()
