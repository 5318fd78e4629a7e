"""The cells in one column of a parquet file."""

import io
from collections.abc import Iterator
from typing import Any

from .._base.text import printable
from .cells import Further, Gap, ListError, excerpt, names_in

_LARGEST_IN_MEMORY = 2_000_000_000
_CHUNK = 1 << 20


def cells(file: io.BufferedReader, column: str | None, can_seek: bool) -> Iterator[str]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise ListError("is parquet, which takes pyarrow to read: pip install pyarrow") from None
    source = file if can_seek else _in_memory(file)
    try:
        table = pyarrow.parquet.ParquetFile(source, pre_buffer=False)
        for number, value in enumerate(_values(table, column), 1):
            names = names_in(value)
            yield names[0] if names else Gap(f"row {number}")
            yield from map(Further, names[1:])
    except (pyarrow.ArrowException, OSError) as error:
        if getattr(error, "errno", None):  # from the source, and not from pyarrow
            raise
        raise ListError(f"is not valid parquet: {excerpt(str(error), 200)}") from None


def _values(table: Any, column: str | None) -> Iterator[object]:
    # Flattened, a struct's fields are columns such as "image.path", which are read without the image's bytes.
    titles = table.schema_arrow.empty_table().flatten().column_names
    title = _choose(titles, column)
    for batch in table.iter_batches(columns=[title], use_threads=False):
        values = batch.column(0)
        if batch.schema.names[0] != title:
            values = values.flatten()[0]
        yield from values.to_pylist()


def _choose(titles: list[str], column: str | None) -> str:
    choices = f"its columns are: {excerpt(', '.join(titles), 300)}"
    if not column:
        if len(titles) != 1:
            raise ListError(f"is a parquet table, so give --column; {choices}")
        return titles[0]
    if column.isdecimal() and column not in titles and 0 < int(column) <= len(titles):
        column = titles[int(column) - 1]
    exact = [title for title in titles if title == column]
    matching = exact or [title for title in titles if title.casefold() == column.casefold()]
    if len(matching) != 1:
        how_many = "several columns" if matching else "no column"
        raise ListError(f'has {how_many} named "{printable(column)}"; {choices}')
    return matching[0]


def _in_memory(file: io.BufferedReader) -> io.BytesIO:
    """Parquet is read from its end."""
    copy = io.BytesIO()
    while chunk := file.read(_CHUNK):
        copy.write(chunk)
        if copy.tell() > _LARGEST_IN_MEMORY:
            raise ListError("is over 2 GB of parquet, gzipped or in a pipe; give it as a plain file")
    return copy
