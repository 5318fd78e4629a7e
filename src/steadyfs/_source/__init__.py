"""Calls to a mount or a remote store, with retry, throttling and deadlines."""
