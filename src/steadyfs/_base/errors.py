"""The public errors. Each can be rebuilt from its message alone, which is all that a DataLoader worker sends."""

import re

from PIL import UnidentifiedImageError


class SourceUnavailableError(OSError):
    """A mount stayed down, or a file kept failing, for longer than steadyfs waits. `errno` is the last one seen."""

    __module__ = "steadyfs"

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        if len(args) == 1 and (numbers := re.findall(r"\[Errno (\d+)\]", str(args[0]))):
            self.errno = int(numbers[-1])


class CorruptImageError(UnidentifiedImageError):
    """A file does not decode, even when read from its source once more."""

    __module__ = "steadyfs"


class ConfigError(ValueError):
    """A setting has an unknown name or an unusable value."""

    __module__ = "steadyfs"
