"""Listing a folder on a mount."""

import os
import sys

from ..._base.system import scandir
from .. import faults
from ..attempt import Attempt
from ..backend import Child, Listing
from . import descriptors


def listing(attempt: Attempt) -> Listing:
    if sys.platform == "linux" and attempt.last_error:
        return _with_resuming(attempt)
    return list_once(attempt.path, attempt)


def list_once(folder: str, attempt: Attempt) -> Listing:
    children = Listing()
    with scandir(folder) as entries:
        for entry in entries:
            children.append(_child(entry))
            attempt.progress()
    return children


def _with_resuming(attempt: Attempt) -> Listing:
    """A long listing takes many round trips, so starting over after each fault might never get to the end."""
    children = Listing()
    position, failures = 0, 0
    fd = descriptors.acquire(attempt.path, getattr(os, "O_DIRECTORY", 0))
    try:
        while True:
            try:
                os.lseek(fd, position, os.SEEK_SET)  # scandir rewinds when it ends
                with scandir(fd) as entries:
                    for entry in entries:
                        children.append(_child(entry))
                        position, failures = os.lseek(fd, 0, os.SEEK_CUR), 0
                        attempt.progress()
                return children
            except OSError as error:
                failures += 1
                if failures > 12 or not faults.is_transient(error, attempt.policy):
                    raise
    finally:
        descriptors.release(fd)


def _child(entry: os.DirEntry[str]) -> Child:
    inode = 0 if sys.platform == "win32" else entry.inode()  # there it takes a call of its own
    try:
        if entry.is_symlink():
            return Child(entry.name, None, True, inode)
        kind = "directory" if entry.is_dir() else "file" if entry.is_file() else "other"
    except OSError:  # the listing carried no type, and asking for it failed
        return Child(entry.name, None, None, inode)
    return Child(entry.name, kind, False, inode)
