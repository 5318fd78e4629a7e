"""`steadyfs run`."""

import errno
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import click

from .._runtime import current_runtime
from . import output

_EXAMPLES = """\b
Examples:
  steadyfs run --root /data -- python train.py
  steadyfs run --root /data --root /labels -- torchrun --nproc-per-node 8 train.py
"""
_CANNOT_RUN = 126  # as in a shell
_NOT_FOUND = 127
_ASK = "import os, sys\ntry: os.stat(sys.argv[1])\nexcept OSError as error: sys.exit(error.errno)"


@click.command(epilog=_EXAMPLES, context_settings={"allow_interspersed_args": False})
@click.option(
    "--root", "roots", metavar="FOLDER", multiple=True, help="Default: the folders under mounts in the config."
)
@click.argument("command", nargs=-1, required=True)
def run(roots: tuple[str, ...], command: tuple[str, ...]) -> int:
    """Run a Python program, unedited, with its reads below the roots going through steadyfs."""
    from .._install import checked_roots

    folders = checked_roots(*roots)
    if roots:  # not those of a config, which may be shared with machines that have other mounts
        for folder in filter(_is_missing, folders):
            output.note(f"steadyfs: the root {folder} does not exist. Is it misspelt, or not mounted?")
    environment = _environment(folders)
    try:
        if sys.platform == "win32":  # where exec would return to the shell at once
            signal.signal(signal.SIGINT, lambda *_: None)
            return subprocess.call(command, env=environment)
        for ignored in (signal.SIGPIPE, signal.SIGXFSZ):  # by Python, and the command would inherit that
            signal.signal(ignored, signal.SIG_DFL)
        os.execvpe(command[0], command, environment)
    except OSError as error:
        hint = f"; did you mean python {command[0]}?" if command[0].endswith(".py") else ""
        output.note(f"steadyfs: cannot run {command[0]}: {error.strerror}{hint}")
        return _NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_RUN


def _environment(roots: list[str]) -> dict[str, str]:
    """With this, each Python process installs steadyfs as it starts."""
    environment = {**os.environ, "STEADYFS_ROOTS": json.dumps(roots)}
    boot = str(Path(__file__).parent.parent / "_install" / "boot")
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [boot, os.environ.get("PYTHONPATH")]))
    if file := current_runtime().settings.file:  # also for processes that start in another folder
        environment["STEADYFS_CONFIG"] = file
    return environment


def _is_missing(folder: str) -> bool:
    """Asked in another process, as a thread that is stuck on the mount could keep this one from its exec."""
    quiet = subprocess.DEVNULL
    asking = subprocess.Popen([sys.executable, "-IS", "-c", _ASK, folder], stdin=quiet, stdout=quiet, stderr=quiet)
    try:
        return asking.wait(1) == errno.ENOENT
    except subprocess.TimeoutExpired:
        asking.kill()
        return False
