"""torch's DataLoader, reading ahead."""

from .loader import DataLoader

__all__ = ["DataLoader"]
