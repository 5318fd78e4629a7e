"""Hooks for libraries that open files in native code. Each gets a local copy's path, or an open file."""

from .hooks import Hook, check_name, named_hook
from .libraries import HOOKS

__all__ = ["HOOKS", "Hook", "check_name", "named_hook"]
