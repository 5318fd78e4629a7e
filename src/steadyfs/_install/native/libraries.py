"""The table of hooks, and what each library needs beyond a copy of its file."""

import contextlib
import mmap
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ..._paths import Lease, leased_path
from ..._read.routing import PATH_TYPES, Target
from ..._runtime import current_runtime
from . import decoders, hdf5
from .calls import Call
from .hooks import Hook

#: FFmpeg opens further files for these: playlists, and the first of a sequence of images.
_NAMES_OTHERS = re.compile(r"\.(m3u8?|mpd|ffconcat|txt|bmp|exr|jpe?g|p[bgp]m|png|tiff?|webp)$", re.IGNORECASE)
_DATA_FILE = re.compile(rb"^(?:ElementDataFile *=|data ?file:) *(.+?)\s*$", re.MULTILINE)
_PAIRED = re.compile(r"(.*)\.(hdr|img)(\.gz)?")
_LONGEST_HEADER = 1 << 20


def _by_content(call: Call) -> Any:
    return call.on_copy(Lease.BYTES)


def _video(call: Call) -> Any:
    if _NAMES_OTHERS.search(call.target.display):
        return call.unprotected("such a file may lead to others")
    return call.on_copy()


def _capture(call: Call) -> Any:
    def is_not_opened(open_it: Callable[[], Any], path: Any) -> bool:
        open_it()
        return not call.arguments["self"].isOpened()

    return _video(call.failing_if(is_not_opened))


def _av(call: Call) -> Any:
    return call.on_open_file() if call.arguments.get("mode") in (None, "r") else call.plainly()


def _sound_file(call: Call) -> Any:
    if not set(call.arguments.get("mode") or "r") <= set("rb"):
        return call.plainly()
    call.on_copy()
    call.arguments["self"]._name = os.fspath(call.given)
    return None


def _lmdb(call: Call) -> Any:
    if not call.arguments.get("readonly"):
        return call.plainly()
    if call.arguments.get("lock", True):
        return call.unprotected("it may be following a writer. If there is none, pass lock=False")
    return call.on_lease(_folder_of_data) if call.arguments.get("subdir", True) else call.on_copy()


@contextlib.contextmanager
def _folder_of_data(folder: Target) -> Iterator[str]:
    data = current_runtime().router.locate(os.path.join(folder.display, "data.mdb"))
    with leased_path(data, Lease.FILE) as path:
        yield os.path.dirname(path)


def _simple_itk(call: Call) -> Any:
    name = os.path.basename(call.target.display)
    if pair := _PAIRED.fullmatch(name):
        return call.on_copies_of([f"{pair[1]}.{'img' if pair[2] == 'hdr' else 'hdr'}{pair[3] or ''}"])
    if len(call.targets) > 1 or not name.lower().endswith((".mhd", ".nhdr")):
        return call.on_copy()
    data_file = _data_file_of(call.target)
    if data_file.upper() == "LOCAL":
        return call.on_copy()
    if data_file.upper().startswith("LIST") or re.search(r"[/\\%]", data_file):
        return call.unprotected("it names several files, or one in another folder")
    return call.on_copies_of([data_file] if data_file else [])


def _data_file_of(header: Target) -> str:
    """Empty if the header is missing, or names none."""
    with contextlib.suppress(FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError):
        found = _DATA_FILE.search(current_runtime().files.read_all(header)[:_LONGEST_HEADER])
        return os.fsdecode(found[1]) if found else ""
    return ""


def _is_own_file_system(call: Call) -> bool:
    return type(call.arguments.get("filesystem")).__name__ in ("NoneType", "LocalFileSystem")


def _parquet_table(call: Call) -> Any:
    if not _is_own_file_system(call):
        return call.plainly()
    if any(str(name).startswith("__") for name in call.arguments.get("columns") or ()):
        return call.unprotected("it asks for a column such as __filename")
    wants_little = call.arguments.get("columns") is not None or call.arguments.get("filters") is not None
    may_take_file = isinstance(call.given, PATH_TYPES) and call.arguments.get("filesystem") is None
    if wants_little and may_take_file and os.path.isfile(call.given):
        return call.on_open_file()
    if call.arguments.get("filters") is not None or isinstance(call.given, list | tuple):
        return call.unprotected("it chooses among many files. Give it one at a time, or a cached_path of their folder")
    return call.on_copy(Lease.FILE_OR_FOLDER)


def _parquet_parts(call: Call) -> Any:
    if call.arguments.get("filesystem") is not None:
        return call.plainly()
    result = call.on_open_file()
    if file := call.arguments.get("self"):
        file._close_source = True
    return result


def _arrow_mapping(call: Call) -> Any:
    return call.on_copy(Lease.BYTES) if call.arguments.get("mode", "r") in ("r", "rb") else call.plainly()


def _torch_load(call: Call) -> Any:
    """Unless it maps the file, it opens that in Python."""
    serialization = sys.modules["torch.serialization"]
    maps = call.arguments.get("mmap")
    if maps is None:
        maps = getattr(sys.modules.get("torch.utils.serialization.config"), "load", None)
        maps = getattr(maps, "mmap", False)
    is_private = sys.platform == "win32" or serialization.get_default_mmap_options() != mmap.MAP_SHARED
    return call.on_copy() if maps and is_private else call.plainly()


_LMDB = (
    "path map_size subdir readonly metasync sync map_async mode create readahead writemap meminit max_readers max_dbs "
    "max_spare_txns lock"
)

HOOKS = [
    Hook("cv2", "imread", "filename flags dst", decoders.imread),
    Hook("cv2", "imreadmulti", "filename", _by_content),
    Hook("cv2", "imcount", "filename", _by_content),
    Hook("cv2", "imreadanimation", "filename", _by_content, is_optional=True),
    Hook("cv2", "imreadWithMetadata", "filename", _by_content, is_optional=True),
    Hook("cv2", "VideoCapture.__init__", "self filename", _capture),
    Hook("cv2", "VideoCapture.open", "self filename", _capture),
    Hook("torchvision.io.image", "read_file", "path", _by_content),  # read_image and decode_image call it
    Hook("soundfile", "SoundFile.__init__", "self file mode", _sound_file),
    Hook("av", "open", "file mode", _av),
    Hook("torchcodec.decoders", "AudioDecoder.__init__", "self source"),  # torchaudio.load calls it
    Hook("torchcodec.decoders", "VideoDecoder.__init__", "self source", _video),
    Hook("decord.video_reader", "VideoReader.__init__", "self uri", _video),
    Hook("decord.audio_reader", "AudioReader.__init__", "self uri"),
    Hook("h5py", "File.__init__", "self name mode driver libver userblock_size swmr", hdf5.open_file),
    Hook("lmdb", "Environment", _LMDB, _lmdb),  # lmdb.open is another name for it
    Hook("SimpleITK", "ImageFileReader.Execute", "self", _simple_itk, stored_as="FileName"),  # ReadImage calls these
    Hook("SimpleITK", "ImageSeriesReader.Execute", "self", _simple_itk, stored_as="FileNames"),
    Hook("SimpleITK", "ImageFileReader.ReadImageInformation", "self", _simple_itk, stored_as="FileName"),
    Hook("pyarrow", "memory_map", "path mode", _arrow_mapping),
    Hook("pyarrow.ipc", "open_file", "source"),
    Hook("pyarrow.ipc", "open_stream", "source"),
    Hook("pyarrow.feather", "read_table", "source"),
    Hook("pyarrow.feather", "read_feather", "source"),
    Hook("pyarrow.parquet", "read_table", "source", _parquet_table),
    Hook("pyarrow.parquet", "ParquetFile.__init__", "self source", _parquet_parts),
    Hook("pyarrow.parquet", "read_metadata", "where", _parquet_parts),
    Hook("pyarrow.parquet", "read_schema", "where", _parquet_parts),
    Hook("safetensors", "safe_open", "filename"),
    Hook("torch.serialization", "load", "f", _torch_load),
]
