"""In the child: the sampler's code runs a second time here, and must have no effect outside this process.

It guards against what samplers do in good faith. It is no sandbox. Calls go to `posix`, whose functions neither
`install` nor any other patch of `os` replaces.
"""

import ctypes
import io
import mmap
import os
import posix
import re
import resource
import signal
import sys
from typing import Any, NoReturn

import torch

assert sys.platform == "linux"

_PR_SET_PDEATHSIG = 1
_PR_SET_DUMPABLE = 4
_STANDARD_STREAMS = (0, 1, 2)
#: Audit events, by the part before the dot.
_OUTWARD = frozenset(
    {"open", "os", "shutil", "tempfile", "subprocess", "_posixsubprocess", "signal", "resource", "socket", "syslog"}
)
_HARMLESS = frozenset({"os.listdir", "os.scandir", "os.walk", "os.putenv", "os.unsetenv", "socket.gethostname"})
_UNAUDITED = ("mkfifo", "mknod")
_COLLECTIVE = re.compile(r"(?!__).*(reduce|gather|scatter|broadcast|barrier|all_?to_?all|send|recv)")

_libc = ctypes.CDLL(None)


def confine(parent: int, pipe: int) -> int:
    """Returns the pipe's new descriptor. Raises if any step fails."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if posix.getppid() != parent:
        leave()
    torch.set_num_threads(1)  # the parent's pool of threads is not here
    _protect_shared_memory()
    pipe = _close_all_but(pipe)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _prctl(_PR_SET_DUMPABLE, 0)  # the limit does not hold where cores are piped to a program
    _leave_before_collectives()
    for name in _UNAUDITED:
        setattr(os, name, leave)
    sys.addaudithook(_leave_before_outward_calls)
    return pipe


def leave(*args: Any, **kwargs: Any) -> NoReturn:
    posix._exit(0)


def _prctl(option: int, value: int) -> None:
    if _libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))):
        raise OSError("prctl failed")


def _protect_shared_memory() -> None:
    """A write to it, or taking a lock in it, then kills this process."""
    with io.FileIO("/proc/self/maps") as file:
        mappings = file.readall()
    for found in re.finditer(rb"^(?P<start>\w+)-(?P<end>\w+) .w.s ", mappings, re.MULTILINE):
        start = int(found["start"], 16)
        size = int(found["end"], 16) - start
        if _libc.mprotect(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.PROT_READ):
            raise OSError("mprotect failed")


def _close_all_but(pipe: int) -> int:
    while pipe in _STANDARD_STREAMS:  # the program had closed one of them
        pipe = posix.dup(pipe)
    null = posix.open(os.devnull, os.O_RDWR)
    for stream in _STANDARD_STREAMS:
        posix.dup2(null, stream)
    for number in map(int, posix.listdir("/proc/self/fd")):
        if number != pipe and number not in _STANDARD_STREAMS:
            posix.closerange(number, number + 1)  # unlike close, it ignores errors
    return pipe


def _leave_before_collectives() -> None:
    """Each function of torch.distributed calls a method of the group, whatever name it was imported by."""
    if torch.distributed.is_available():
        group = torch.distributed.ProcessGroup
        for name in filter(_COLLECTIVE.match, dir(group)):
            setattr(group, name, leave)


def _leave_before_outward_calls(event: str, args: tuple[Any, ...]) -> None:
    if event.partition(".")[0] in _OUTWARD and event not in _HARMLESS:
        leave()
