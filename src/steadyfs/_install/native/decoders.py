"""Kept pixels for OpenCV and torchvision.io. A buffer's are kept only if it holds the file that was last opened."""

import contextlib
import marshal
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from ..._base.errors import SourceUnavailableError
from ..._paths import Lease
from ..._read.real_files import can_make_memory_file, memory_file
from ..._read.routing import PATH_TYPES, Target
from ..._runtime import current_runtime, existing_runtime
from ..._source.backend import WHOLE_LIMIT
from .calls import Call

#: By module, the functions that decode a buffer.
BUFFER_DECODERS = {"cv2": ["imdecode"], "torchvision.io.image": ["decode_image", "decode_jpeg", "decode_png"]}
_LENGTH = 2  # bytes, of the description that follows the pixels


def imread(call: Call) -> Any:
    options = {name: value for name, value in call.arguments.items() if name != "filename"}
    if not (call.target.route.keeps_pixels and can_make_memory_file() and options.keys() <= {"flags"}):
        return call.on_copy(Lease.BYTES)
    if not isinstance(options.get("flags", 0), int):  # it is an array to decode into
        return call.on_copy(Lease.BYTES)
    try:
        with contextlib.closing(current_runtime().files.open(call.target)) as content:
            file = content.read_all()
    except SourceUnavailableError:
        raise
    except OSError:
        return call.plainly()

    def decode() -> Any:
        with memory_file(file) as copy:
            return call.read(f"/proc/self/fd/{copy.fileno()}")

    return _kept_or_decoded(call.target, _recipe("cv2", "imread", (), options), file, decode)


def decoding(library: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The stand-in for one of BUFFER_DECODERS."""
    runtime = existing_runtime()
    if not (args and runtime and runtime.settings.may_keep_pixels()):
        return original(*args, **kwargs)
    buffer, *options = args
    if original.__name__ == "decode_image" and isinstance(buffer, PATH_TYPES):
        buffer = sys.modules["torchvision.io.image"].read_file(str(buffer))
    decode = partial(original, buffer, *options, **kwargs)
    recipe = _recipe(library, original.__name__, tuple(options), kwargs)
    file = _bytes_in(buffer) if recipe else None
    target = current_runtime().files.last_opened_with(file) if file else None
    return _kept_or_decoded(target, recipe, file, decode) if target and file else decode()


def _recipe(library: str, function: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """Empty if an option is more than a number, a word or a member of an enum."""
    values = [getattr(value, "value", value) for value in (*args, *kwargs.values())]
    if not all(isinstance(value, int | str) for value in values):
        return ""
    return f"{library} {sys.modules[library].__version__} {function} {values} {list(kwargs)}"


def _bytes_in(buffer: Any) -> bytes | None:
    kind = type(buffer).__name__
    if kind == "Tensor" and buffer.is_cpu and str(buffer.dtype) == "torch.uint8":
        buffer = buffer.numpy()
    elif kind != "ndarray":
        return None
    is_plain = buffer.dtype == "uint8" and buffer.ndim == 1 and buffer.flags.c_contiguous
    return bytes(buffer.data) if is_plain and buffer.size <= WHOLE_LIMIT else None


def _kept_or_decoded(target: Target, recipe: str, file: bytes, decode: Callable[[], Any]) -> Any:
    files = current_runtime().files
    if recipe and (packed := files.pixels.find(target, recipe, file)) is not None:
        return _unpack(packed)
    decoded = decode()
    is_whole = not file.startswith(b"\xff\xd8") or b"\xff\xd9" in file[-4096:]  # OpenCV lets a truncated JPEG through
    if recipe and is_whole and (packed := _pack(decoded)) and not files.is_secret(target):
        files.pixels.keep(target, recipe, file, packed)
    return decoded


def _pack(decoded: Any) -> bytes | None:
    """In the order in which it lies in memory, which for torchvision's channels is not that of its axes."""
    is_tensor = type(decoded).__name__ == "Tensor" and decoded.is_cpu
    if not (is_tensor or type(decoded).__name__ == "ndarray"):
        return None
    array = decoded.numpy() if is_tensor else decoded
    in_memory = array.transpose(sorted(range(array.ndim), key=lambda axis: -array.strides[axis]))
    if not in_memory.flags.c_contiguous:
        return None
    description = marshal.dumps((is_tensor, array.dtype.str, array.shape, array.strides))
    return b"".join([in_memory.data, description, len(description).to_bytes(_LENGTH)])


def _unpack(packed: bytes) -> Any:
    end = len(packed) - _LENGTH - int.from_bytes(packed[-_LENGTH:])
    is_tensor, kind, shape, strides = marshal.loads(packed[end:-_LENGTH])
    array = sys.modules["numpy"].ndarray(shape, kind, packed, strides=strides)
    if not is_tensor:
        return array.copy()
    torch = sys.modules["torch"]
    steps = [stride // array.itemsize for stride in strides]
    tensor = torch.empty_strided(shape, steps, dtype=getattr(torch, array.dtype.name), device="cpu")
    tensor.numpy()[...] = array
    return tensor
