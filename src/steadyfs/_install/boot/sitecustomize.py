"""`steadyfs run` puts this folder on PYTHONPATH, so every Python process that it leads to starts here."""

import importlib
import json
import os
import sys


def _start() -> None:
    here, this = os.path.dirname(os.path.abspath(__file__)), sys.modules.pop(__name__)
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    try:
        importlib.import_module(__name__)  # the one that this hides
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)
        _install()


def _install() -> None:
    try:
        import steadyfs

        steadyfs.install(*json.loads(os.environ["STEADYFS_ROOTS"]))
    except (ImportError, SyntaxError) as error:
        print(f"steadyfs: {sys.executable} reads without steadyfs, which it cannot import: {error}", file=sys.stderr)
    except (ValueError, OSError) as error:  # Python would print it and carry on, unprotected
        print(f"steadyfs: {error}", file=sys.stderr, flush=True)
        os._exit(2)


if __name__ == "sitecustomize" and "STEADYFS_ROOTS" in os.environ:
    _start()
