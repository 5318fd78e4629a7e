"""The checksummed, bounded cache on the local disk."""
