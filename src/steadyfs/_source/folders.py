"""Listing a folder on a mount."""

import os
import sys
from typing import Any

from .._base.system import scandir
from . import descriptors, faults
from .backend import Item, Listing
from .call import Call


def listing(call: Call[Any]) -> Listing:
    if sys.platform == "linux" and call.failure:
        return _with_resuming(call)
    items = Listing()
    with scandir(call.path) as entries:
        for entry in entries:
            items.append(_item(entry))
            call.stir()
    return items


def _with_resuming(call: Call[Any]) -> Listing:
    """A long listing takes many round trips, so starting over after each fault might never get to the end."""
    items = Listing()
    position, failures = 0, 0
    fd = descriptors.acquire(call.path, getattr(os, "O_DIRECTORY", 0))
    try:
        while True:
            try:
                os.lseek(fd, position, os.SEEK_SET)  # scandir rewinds when it ends
                with scandir(fd) as entries:
                    for entry in entries:
                        items.append(_item(entry))
                        position, failures = os.lseek(fd, 0, os.SEEK_CUR), 0
                        call.stir()
                return items
            except OSError as error:
                failures += 1
                if failures > 12 or not faults.passes(error, call.policy):
                    raise
    finally:
        descriptors.release(fd)


def _item(entry: os.DirEntry[str]) -> Item:
    inode = 0 if sys.platform == "win32" else entry.inode()  # there it takes a call of its own
    try:
        if entry.is_symlink():
            return Item(entry.name, None, True, inode)
        kind = "directory" if entry.is_dir() else "file" if entry.is_file() else "other"
    except OSError:  # the listing carried no type, and asking for it failed
        return Item(entry.name, None, None, inode)
    return Item(entry.name, kind, False, inode)
