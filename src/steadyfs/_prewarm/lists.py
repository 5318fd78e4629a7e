"""Reading the paths from a list, in its rows' order, whatever its format."""

import csv
import gzip
import itertools
import json
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import IO, NamedTuple

from .._base.text import counted, printable
from . import formats, parquet_lists
from .cells import Cells, Further, Gap, ListError, excerpt, tidy
from .places import Places
from .tables import FILE_NAME
from .text_lists import TextList

_HEAD = 40  # names that are looked up to tell how the rest are spelled
_MOST_STRAY_SPACES = 40  # names that exist only without the spaces around them, before the source is asked no more
_GAPS_SHOWN = 10
_TITLE = re.compile(r"[\s=:]|^\w*(path|file|folder|dir|directory|name|image|class|label|id|url|key)s?$", re.I)
_ONE_PATH_A_ROW = "--share counts rows, so it needs one path in each"


class ListOptions(NamedTuple):
    root: str | None = None
    column: str | None = None
    suffix: str = ""
    one_path_a_row: bool = False


class PathList:
    def __init__(self, name: str, options: ListOptions, note: Callable[[str], None]) -> None:
        self._name = name
        self._shown = printable(name)
        self._options = options
        self._note = note
        self._places = Places(name, options.root, options.suffix)
        self._stray_space_checks = _MOST_STRAY_SPACES

    def read(self, file: IO[bytes]) -> Iterator[str]:
        try:
            paths = map(self._places.path, self._names(self._cells(file)))
            first = next(paths, None)
            if first is None:
                self._note(f"{self._shown} holds no paths")
            else:
                yield from itertools.chain([first], paths)
        except csv.Error as error:
            raise ListError(f"{self._shown} is not a valid table: {error}") from None
        except gzip.BadGzipFile, zlib.error, EOFError:
            raise ListError(f"{self._shown} is gzip that is damaged or cut short") from None
        except ListError as error:
            raise ListError(f"{self._shown} {error}") from None

    def _cells(self, file: IO[bytes]) -> Cells:
        column = self._options.column and self._options.column.strip()
        content = formats.unpacked(file)
        if formats.is_parquet(content):
            return Cells(parquet_lists.cells(content, column, can_seek=content is file and file.seekable()))
        formats.require_text(content, self._name)
        return TextList(column, self._places).cells(content)

    def _names(self, cells: Cells) -> Iterator[str]:
        first = list(itertools.islice(cells.values, _HEAD))
        # Lists from Windows have backslashes, and so has JSON with a string on each line.
        # Spaces around a name are nearly always stray.
        spellings: list[Callable[[str], str]] = [str] if cells.is_literal else [str.strip, tidy, _unescape]
        spell = max(spellings, key=lambda spell: self._places.count(map(spell, first)))
        spelled = list(map(spell, first))
        self._places.settle(spelled)
        titles = self._titles(spelled) if cells.may_have_titles else 0
        while titles and isinstance(first[titles - 1], Gap):  # it may be the first row, which --share must know
            titles -= 1
        if titles:
            self._note(f"{self._shown}: taken as a title, and skipped: {excerpt(' / '.join(first[:titles]), 200)}")
        suffixes = set(map(_suffix, self._places.existing(spelled)))
        for name in self._without_gaps(itertools.chain(first[titles:], cells.values), suffixes):
            yield name if name != name.strip() and self._exists_with_spaces(name) else spell(name)

    def _exists_with_spaces(self, name: str) -> bool:
        if not self._stray_space_checks:
            return False
        if self._places.count([name]):
            return True
        self._stray_space_checks -= 1
        return False

    def _without_gaps(self, cells: Iterable[str], suffixes: set[str]) -> Iterator[str]:
        gaps = 0
        for cell in cells:
            if isinstance(cell, Gap):
                self._refuse_stray_path(cell, suffixes)
                gaps += 1
                if gaps <= _GAPS_SHOWN:
                    self._note(f"{self._shown}: skipped a row with nothing in that column: {excerpt(cell)}")
                continue
            if self._options.one_path_a_row and gaps:
                raise ListError(f"has a row with no path; {_ONE_PATH_A_ROW}")
            if self._options.one_path_a_row and isinstance(cell, Further):
                raise ListError(f"has a row with several paths; {_ONE_PATH_A_ROW}")
            yield cell
        if gaps > _GAPS_SHOWN:
            self._note(f"{self._shown}: skipped {counted(gaps, 'such row')} in all")

    def _refuse_stray_path(self, gap: Gap, suffixes: set[str]) -> None:
        """Skipping the row would leave out a file like those in the column."""
        alike = [name for name in map(tidy, gap.strays) if _suffix(name) in suffixes]
        if alike and (found := self._places.existing(alike)):
            raise ListError(f"has a row with {excerpt(found[0])} outside that column; make the rows alike")

    def _titles(self, names: list[str]) -> int:
        """How many of the first names neither exist nor look like those that do."""
        real = self._places.existing(names)
        suffixes = set() if self._options.suffix else set(map(_suffix, real)) - {""}

        def is_title(name: str) -> bool:
            if not real or name in real or FILE_NAME.search(name) or _suffix(name) in suffixes:
                return False
            return bool(suffixes or _TITLE.search(name))  # among folders or ids, a bare word may be one that is missing

        return len(list(itertools.takewhile(is_title, names)))


def _unescape(name: str) -> str:
    try:
        return str(json.loads(f'"{name.strip()}"'))
    except json.JSONDecodeError:
        return name.strip()


def _suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()
