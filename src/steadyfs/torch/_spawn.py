"""Starting a worker by spawn, so that its early death is an error and not a hang.

On POSIX, spawn writes a new process's arguments to a pipe of which the parent still holds both ends. If the worker
dies first, as it does without a main guard, and the data set is larger than the pipe, that write waits for good. So
the arguments go through a second pipe, whose reading end the parent closes before it writes.
"""

import multiprocessing
import pickle
import sys
from collections.abc import Callable
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any

IS_AVAILABLE = sys.platform != "win32"


class Context:
    """A multiprocessing context like the given one, whose processes raise BrokenPipeError where they would hang."""

    def __init__(self, context: Any) -> None:
        self._context = context

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def Process(self, *, target: Callable[..., Any], args: tuple[Any, ...] = (), **options: Any) -> _Process:
        piped = _PipedTarget(partial(target, *args))
        return _Process(self._context.Process(target=piped, **options), piped)


class _Process:
    """The context's own process, whose target is sent once it has started."""

    def __init__(self, process: Any, target: _PipedTarget) -> None:
        vars(self).update(_process=process, _target=target)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._process, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._process, name, value)

    def start(self) -> None:
        target = vars(self).pop("_target")  # it holds a copy of the data set, which must not outlive this call
        with target.reader, target.writer:
            self._process.start()
            target.reader.close()
            with open(target.writer.fileno(), "wb", closefd=False) as pipe:
                pipe.write(target.pickled)


class _PipedTarget:
    """Is pickled as the reading end of a pipe, and unpickled as the function that then comes through it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.reader, self.writer = multiprocessing.Pipe(duplex=False)
        self.pickled: bytes | memoryview = b""

    def __reduce__(self) -> tuple[Any, ...]:
        # No sooner and no later: locks and queues can be pickled only while their process is.
        self.pickled = ForkingPickler.dumps(self._function)
        return _receive, (self.reader,)


def _receive(reader: Any) -> Any:
    with open(reader.fileno(), "rb", closefd=False) as pipe:
        function = pickle.load(pipe)
    # Not after an error: the parent would see the broken pipe, and end this worker before it has printed why.
    reader.close()
    return function
