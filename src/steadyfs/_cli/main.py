"""Where the command starts."""

import sys

from . import launch


def main() -> None:
    """Each job waits for `run`, so that does without click, which is slow to import."""
    if sys.argv[1:2] == ["run"] and (request := launch.parse(sys.argv[2:])):
        sys.exit(launch.launch(request))
    from . import group

    sys.exit(group.dispatch())
