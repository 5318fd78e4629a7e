"""Running ahead of a loop that goes through names in order: those of a listing, or of one of the program's lists."""

from .scans import PAUSE, Scans

__all__ = ["PAUSE", "Scans"]
