"""The read path: route, look up, check, fetch, keep."""
