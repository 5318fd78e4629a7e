"""torch's DataLoader, reading ahead, and a sampler that lets the nodes' caches add up."""

from .distributed import DistributedSampler
from .loader import DataLoader

__all__ = ["DataLoader", "DistributedSampler"]
