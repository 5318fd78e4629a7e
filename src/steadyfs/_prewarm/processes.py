"""Workers in other processes: one Python process cannot keep a fast mount busy.

They are plain subprocesses. Forking a training process is not safe, and spawning would run the user's script again.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
from typing import IO

from .._base import inherited
from .._base.threads import start_thread
from .worker import Exchange, Options, Progress, Worker

_START = f"import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); import {__name__}; {__name__}.main()"


def run_in_subprocess(options: Options, exchange: Exchange) -> None:
    """Run a worker, and pass its exchanges on until it ends."""
    state = inherited.InheritedState(inherited.state.job, settings=inherited.state.settings)
    child = subprocess.Popen([sys.executable, "-P", "-c", _START], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert child.stdin and child.stdout
    try:
        _send(child.stdin, sys.path)
        _send(child.stdin, (state, options))
        while progress := pickle.load(child.stdout):
            _send(child.stdin, exchange(progress))
    finally:
        child.kill()  # it has nothing left to lose
        with contextlib.suppress(OSError):
            child.stdout.close()
            child.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(1)  # no longer, as it may be stuck on the mount


def main() -> None:
    incoming = sys.stdin.buffer
    outgoing = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides

    def exchange(progress: Progress) -> list[str] | None:
        _send(outgoing, progress)
        paths: list[str] | None = pickle.load(incoming)
        return paths

    def work() -> None:
        with contextlib.suppress(EOFError, BrokenPipeError):  # the parent is gone
            state, options = pickle.load(incoming)
            inherited.adopt(state)
            Worker(options, exchange).run()
            _send(outgoing, None)

    start_thread(work).join()  # only a thread of ours may be bound to a core


def _send(pipe: IO[bytes], message: object) -> None:
    pickle.dump(message, pipe)
    pipe.flush()
