"""Finding each index's files without reading its sample.

A rule is a template of fixed text and fields. A field is a value that an index leads to inside the data set, such
as `samples[i][0]` or `images[ids[i]]["file_name"]`. Rules are fitted to the paths that samples were seen to read,
and fitted again when they turn out wrong.
"""

from .finder import PathFinder
from .mentions import mentioned_paths

__all__ = ["PathFinder", "mentioned_paths"]
