"""Seeing ahead in any sampler: a forked child goes on drawing from it, and its draws are the guesses.

The child has its own copy of every random state, so nothing changes in the parent, or for its other threads.
"""

from .forecast import Forecast

__all__ = ["Forecast"]
