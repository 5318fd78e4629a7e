"""Daemon threads, which a stuck call cannot turn into a process that never exits."""

import threading
from collections.abc import Callable


def start_thread(target: Callable[..., object], *args: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=args, name="steadyfs", daemon=True)
    thread.start()
    return thread


def try_thread(target: Callable[..., object], *args: object) -> threading.Thread | None:
    """None if no more threads are to be had just now."""
    try:
        return start_thread(target, *args)
    except RuntimeError:
        return None
