"""Lanes in other processes: one Python process cannot keep a fast mount busy.

They are plain subprocesses. Forking a training process is not safe, and spawning would run the user's script again.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
from typing import IO, Any

from .._base import handover
from .lane import Exchange, Lane, Options

_START = f"import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); import {__name__}; {__name__}.serve()"


def lend(options: Options, exchange: Exchange) -> None:
    """Run a lane in a new process, and pass its exchanges on until it ends."""
    handed = pickle.dumps(sys.path) + pickle.dumps(
        ({key: handover.values[key] for key in ("job", "settings")}, options)
    )
    with subprocess.Popen([sys.executable, "-P", "-c", _START], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        assert child.stdin and child.stdout
        try:
            child.stdin.write(handed)
            child.stdin.flush()
            while request := pickle.load(child.stdout):
                _send(child.stdin, exchange(*request))
        finally:
            child.kill()  # it has nothing left to lose, and may be stuck on the mount
            with contextlib.suppress(OSError):
                child.stdin.close()


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides
    incoming, outgoing = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    values, options = pickle.load(incoming)
    handover.arrive(values)

    def exchange(*request: Any) -> list[str] | None:
        _send(outgoing, request)
        paths: list[str] | None = pickle.load(incoming)
        return paths

    with contextlib.suppress(EOFError, BrokenPipeError):  # the parent is gone
        Lane(options, exchange).run()
        _send(outgoing, None)


def _send(pipe: IO[bytes], message: object) -> None:
    pickle.dump(message, pipe)
    pipe.flush()
