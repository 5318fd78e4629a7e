"""Every Python process that `steadyfs run` leads to starts here.

This folder is on the PYTHONPATH, and steadyfs.pth puts it on sys.path too. That file does no more, since it may be read
before the folders of steadyfs's dependencies are known.
"""

import atexit
import contextlib
import importlib
import json
import os
import sys

_BOOT = os.path.join("steadyfs", "_install", "boot")


def _start() -> None:
    this = sys.modules.pop(__name__)
    sys.path[:] = [entry for entry in sys.path if not entry.endswith(_BOOT)]  # another environment's too
    _sum_up_at_exit()  # the first to be registered is the last to run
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

        roots = json.loads(os.environ["STEADYFS_ROOTS"])
        readers = json.loads(os.environ.get("STEADYFS_READERS") or "[]")
        options = {"readers": readers} if readers else {}
        steadyfs.install(*roots, **options)
    except (ImportError, SyntaxError) as error:
        print(f"steadyfs: {sys.executable} reads without steadyfs, which it cannot import: {error}", file=sys.stderr)
    except (ValueError, OSError) as error:  # Python would print it and carry on, unprotected
        print(f"steadyfs: {error}", file=sys.stderr, flush=True)
        os._exit(2)


def _sum_up_at_exit() -> None:
    run = os.environ.get("STEADYFS_RUN", "")
    is_the_command = run.startswith(f"{os.getpid()}-")
    if is_the_command:
        with contextlib.suppress(OSError):
            atexit.register(_sum_up, run, os.fstat(2))


def _sum_up(run: str, first_stderr: os.stat_result) -> None:
    with contextlib.suppress(ImportError, SyntaxError):  # the watcher does it then
        from steadyfs._cli import summary

        summary.write_as_command(run, first_stderr)


if __name__ == "sitecustomize" and "STEADYFS_ROOTS" in os.environ:
    _start()
