"""What keeps an open file on a mount the same file, whatever becomes of its name."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .._base.descriptor import Descriptor
    from .backend import Version
    from .mount.attributes import Attributes
    from .mount.descriptors import Held

#: Seconds for which closing waits for the mount.
_PATIENCE = 1.0


class Handle:
    """All tasks for one open file share it, and the backend fills it in. It holds one descriptor at most."""

    __slots__ = ("anchor", "file", "is_closed", "is_lent", "seen", "version", "wants_anchor", "was_locked")

    def __init__(self, wants_anchor: bool = False) -> None:
        self.wants_anchor = wants_anchor
        #: Stands for the file without holding it open on the server, and so costs no round trip. Only Linux has it.
        self.anchor: Descriptor | None = None
        self.file: Held | None = None
        #: The one that the reader opened.
        self.version: Version | None = None
        #: The file's attributes when it was last known to hold that version.
        self.seen: Attributes | None = None
        #: The program may use the descriptor too, so it is left as `open` would leave it.
        self.is_lent = False
        #: Descriptors that have been replaced since the program took a lock, which closing any of them could end.
        self.was_locked: list[Held] | None = None
        self.is_closed = False

    def keep(self, file: Held) -> None:
        if self.was_locked is not None:
            self.was_locked.append(file)
        self.file = file
        self.anchor = None
        if self.is_closed:
            self.file = None

    def close(self, wait: bool) -> None:
        """A finaliser may call it. Until it is closed, the file's folder cannot be removed, and its locks hold."""
        self.is_closed = True
        self.anchor = self.was_locked = None
        closed = self.file.closed if self.file else None
        self.file = None
        if closed and wait:
            closed.acquire(timeout=_PATIENCE)
