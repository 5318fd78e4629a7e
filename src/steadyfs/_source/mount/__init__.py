"""The backends for mounted file systems."""
