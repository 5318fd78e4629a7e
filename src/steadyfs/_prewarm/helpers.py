"""Lanes in other processes: one Python process cannot keep a fast mount busy.

They are plain subprocesses. Forking a training process is not safe, and spawning would run the user's script again.
The command has nothing to fear from a fork, so it saves their start-up by forking them before it does anything else.
"""

import contextlib
import gc
import itertools
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Iterator
from typing import IO, Any

import psutil

from .._base import handover
from .._base.threads import start_thread
from .lane import Exchange, Lane, Options

#: To a helper, and from it.
Pipes = tuple[IO[bytes], IO[bytes]]

_START = f"import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); import {__name__}; {__name__}.main()"
#: Forked helpers that have not been given a lane.
spares: list[Pipes] = []


def lend(options: Options, exchange: Exchange) -> None:
    """Run a lane in another process, and pass its exchanges on until it ends."""
    with contextlib.ExitStack() as stack:
        try:
            outgoing, incoming = spares.pop()
        except IndexError:
            outgoing, incoming = stack.enter_context(_started())
        stack.callback(_close, outgoing, incoming)
        _send(outgoing, ({key: handover.values[key] for key in ("job", "settings")}, options))
        while request := pickle.load(incoming):
            _send(outgoing, exchange(*request))


@contextlib.contextmanager
def _started() -> Iterator[Pipes]:
    with subprocess.Popen([sys.executable, "-P", "-c", _START], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        assert child.stdin and child.stdout
        try:
            _send(child.stdin, sys.path)
            yield child.stdin, child.stdout
        finally:
            child.kill()  # it has nothing left to lose, and may be stuck on the mount


@contextlib.contextmanager
def forked(count: int) -> Iterator[None]:
    """Keep spares for the length of the block. Only for a process that has no other thread yet."""
    gc.freeze()  # or each collection, and the exit, would copy and visit all that has been imported
    with contextlib.ExitStack() as stack:
        stack.callback(spares.clear)
        with contextlib.suppress(OSError):  # no process is to be had, and perhaps none is needed
            for _ in range(count):
                _fork(stack)
        yield


def _fork(stack: contextlib.ExitStack) -> None:
    if sys.platform == "linux":
        (to_child, outgoing), (incoming, from_child) = _pipe(), _pipe()
        if not (child := os.fork()):
            try:
                _close(outgoing, incoming, *itertools.chain(*spares))
                _serve(to_child, from_child)
            finally:
                os._exit(0)
        _close(to_child, from_child)
        stack.callback(_end, psutil.Process(child))
        spares.append((outgoing, incoming))


def _end(child: psutil.Process) -> None:
    with contextlib.suppress(psutil.Error):
        child.kill()
        child.wait(1)  # no longer, as it may be stuck on the mount


def main() -> None:
    outgoing = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    _serve(sys.stdin.buffer, outgoing)


def _serve(incoming: IO[bytes], outgoing: IO[bytes]) -> None:
    def exchange(*request: Any) -> list[str] | None:
        _send(outgoing, request)
        paths: list[str] | None = pickle.load(incoming)
        return paths

    def run() -> None:
        with contextlib.suppress(EOFError, BrokenPipeError):  # the parent is gone
            values, options = pickle.load(incoming)
            handover.arrive(values)
            Lane(options, exchange).run()
            _send(outgoing, None)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides
    start_thread(run).join()  # a lane binds its thread to a core, and the main thread's cores are the process's


def _pipe() -> tuple[IO[bytes], IO[bytes]]:
    reading, writing = os.pipe()
    return os.fdopen(reading, "rb"), os.fdopen(writing, "wb")


def _close(*pipes: IO[bytes]) -> None:
    for pipe in pipes:
        with contextlib.suppress(OSError):
            pipe.close()


def _send(pipe: IO[bytes], message: object) -> None:
    pickle.dump(message, pipe)
    pipe.flush()
