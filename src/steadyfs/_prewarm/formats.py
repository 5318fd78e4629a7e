"""Telling a list's format from its first bytes."""

import gzip
import io
import re
from typing import IO, cast

from .cells import ListError

_START = 1024
_GZIP = b"\x1f\x8b"
_PARQUET = re.compile(rb"PAR1[\x00-\x08\x15]")
_CONTROL = re.compile(rb"[\x01-\x08\x0e-\x19\x1c-\x1f]")
_MOST_CONTROLS = 0.02  # as a share of the bytes; random ones have 0.09
_YAML_NAME = re.compile(r"\.ya?ml(\.gz)?$", re.I)
_WHAT_IS_READ = "save the paths as UTF-8 text, CSV, JSON or parquet, gzipped or not"
_REFUSED = {
    "gzipped twice": _GZIP,
    "compressed with bzip2": rb"BZh\d1AY",
    "compressed with xz": rb"\xfd7zXZ",
    "compressed with Zstandard": rb"\x28\xb5\x2f\xfd",
    "a zip archive, such as a workbook, an .npz or a PyTorch file": rb"PK\x03\x04",
    "a 7z archive": rb"7z\xbc\xaf",
    "a tar archive": rb"(?s).{257}ustar(\x0000|  \x00)",
    "an Excel workbook": rb"\xd0\xcf\x11\xe0",
    "a NumPy array": rb"\x93NUMPY",
    "a pickle": rb"\x80[\x02-\x05]",
    "a MATLAB file": rb"MATLAB \d\.\d MAT-file",
    "an HDF5 file": rb"\x89HDF",
    "an SQLite database": rb"SQLite format 3\x00",
    "an Arrow or Feather file": rb"ARROW1\x00|\xff\xff\xff\xff",
    "an image": rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|II\*\x00|MM\x00\*",
    "a PDF": rb"%PDF-",
    "XML or HTML": rb"(\xef\xbb\xbf)?\s*<([?!]|[A-Za-z][\w:-]*(>\s*<|\s+[\w:-]+=))",
    "a Git LFS pointer, whose file `git lfs pull` fetches": rb"version https://git-lfs",
    "UTF-16 or UTF-32": rb"\xff\xfe|\xfe\xff|\x00\x00\xfe\xff|\x00?([^\x00]\x00){12}",
}


def unpacked(file: IO[bytes]) -> io.BufferedReader:
    buffered = _buffered(file)
    if not buffered.peek().startswith(_GZIP):
        return buffered
    return _buffered(gzip.GzipFile(fileobj=buffered, mode="rb"))


def is_parquet(file: io.BufferedReader) -> bool:
    return _PARQUET.match(file.peek()) is not None


def require_text(file: io.BufferedReader, name: str) -> None:
    if kind := _refused_kind(file.peek()[:_START], name):
        raise ListError(f"is {kind}; {_WHAT_IS_READ}")


def _refused_kind(start: bytes, name: str) -> str | None:
    for kind, signature in _REFUSED.items():
        if re.match(signature, start):
            return kind
    if _YAML_NAME.search(name):
        return "YAML"
    controls = len(_CONTROL.findall(start))
    if controls > 2 + _MOST_CONTROLS * len(start):
        return "binary, in an unknown format"
    return None


def _buffered(file: IO[bytes] | gzip.GzipFile) -> io.BufferedReader:
    return file if isinstance(file, io.BufferedReader) else io.BufferedReader(cast(io.RawIOBase, file))
