"""Starting the command of `steadyfs run`. Each job waits for this, so it imports as little as it can."""

import contextlib
import errno
import getopt
import json
import os
import select
import signal
import sys
import time

from .._base.run import Run
from . import exit_status

_BOOT = os.path.join(os.path.dirname(os.path.dirname(__file__)), "_install", "boot")
_PATIENCE = 1.0  # seconds, for a path that may be on a mount that hangs


class Request:
    def __init__(
        self, command: list[str], roots: list[str], readers: list[str], is_quiet: bool, keeps_pixels: bool
    ) -> None:
        self.command = command
        self.roots = roots
        self.readers = readers
        self.is_quiet = is_quiet
        self.keeps_pixels = keeps_pixels


def parse(arguments: list[str]) -> Request | None:
    """None for a mistake or `--help`."""
    try:
        options, command = getopt.getopt(arguments, "", ["root=", "reader=", "quiet", "keep-pixels"])
    except getopt.GetoptError:
        return None
    roots = [value for name, value in options if name == "--root"]
    readers = [value for name, value in options if name == "--reader"]
    flags = {name for name, _ in options}
    return Request(command, roots, readers, "--quiet" in flags, "--keep-pixels" in flags) if command else None


def launch(request: Request) -> int:
    """Become the command. Returns an exit status if that fails, and on Windows."""
    try:
        environment = _environment(request)
    except (ValueError, OSError) as error:
        _note(str(error))
        return exit_status.of(error)
    except KeyboardInterrupt:
        return exit_status.INTERRUPTED
    program = request.command[0]
    try:
        return _start(request, environment)
    except (ValueError, OSError) as error:
        hint = f"; did you mean python {program}?" if program.endswith(".py") else ""
        _note(f"cannot run {program}: {getattr(error, 'strerror', error)}{hint}")
        return exit_status.NOT_FOUND if isinstance(error, FileNotFoundError) else exit_status.CANNOT_RUN


def _environment(request: Request) -> dict[str, str]:
    """With this, each Python process installs steadyfs as it starts."""
    for reader in request.readers:
        if "." not in reader or not all(name.isidentifier() for name in reader.split(".")):
            raise ValueError(f"--reader takes MODULE.FUNCTION, such as mylib.load_scan, not '{reader}'")
    environment = dict(os.environ)
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [_BOOT, os.environ.get("PYTHONPATH")]))
    environment["STEADYFS_READERS"] = json.dumps(request.readers)
    if request.keeps_pixels:
        environment["STEADYFS_KEEP_PIXELS"] = "true"
    if request.roots:
        roots = _given_roots(request.roots)
        config = _config_of_this_folder()
    else:
        roots, config = _configured_roots_and_file()
    environment["STEADYFS_ROOTS"] = json.dumps(roots)
    if config:  # also for processes that start in another folder
        environment["STEADYFS_CONFIG"] = config
    return environment


def _given_roots(names: list[str]) -> list[str]:
    might_be_refused = any(not name or ":" in name for name in names)
    roots = _checked_roots(names) if might_be_refused else [_in_full(name) for name in names]
    for root in roots:
        if _look_for(root) == errno.ENOENT:
            _note(f"the root {root} does not exist. Is it misspelt, or not mounted?")
    return roots


def _config_of_this_folder() -> str | None:
    if named := os.environ.get("STEADYFS_CONFIG"):
        return _in_full(named)
    return _in_full("steadyfs.toml") if _look_for("steadyfs.toml") == 0 else None


def _configured_roots_and_file() -> tuple[list[str], str | None]:
    """These are not looked for: a config may be shared with machines that have other mounts."""
    import threading

    from .._base import settings
    from .._base.text import is_url

    loaded: list[settings.Settings] = []

    def load() -> None:
        with contextlib.suppress(ValueError, OSError):
            loaded.append(settings.load())

    loading = threading.Thread(target=load, daemon=True)
    loading.start()
    loading.join(_PATIENCE)
    if loaded and (roots := [prefix for prefix in loaded[0].mounts if not is_url(prefix)]):
        return roots, loaded[0].file
    from .._runtime import current_runtime  # it waits longer, and says what is wrong

    return _checked_roots([]), current_runtime().settings.file


def _checked_roots(names: list[str]) -> list[str]:
    from .._install import checked_roots

    return checked_roots(*names)


def _in_full(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _errno_of_stat(path: str) -> int:
    try:
        os.stat(path)
    except OSError as error:
        return error.errno or errno.EIO
    return 0


def _note(message: str) -> None:
    from . import output

    output.note(f"steadyfs: {message}")


if sys.platform == "win32":

    def _start(request: Request, environment: dict[str, str]) -> int:
        """Here exec would return to the shell at once."""
        import subprocess

        signal.signal(signal.SIGINT, lambda *_: None)
        if request.is_quiet:
            return subprocess.call(request.command, env=environment)
        run = Run(os.getpid(), time.time_ns(), watcher=0)
        environment["STEADYFS_RUN"] = run.name
        status = subprocess.call(request.command, env=environment)
        from . import summary

        summary.write(summary.line(run))
        return status

    def _look_for(path: str) -> int | None:
        from .._base.threads import Detached

        asking = Detached(lambda: _errno_of_stat(path))
        return asking.result() if asking.wait(_PATIENCE) else None

else:
    from . import watcher

    def _start(request: Request, environment: dict[str, str]) -> int:
        with contextlib.ExitStack() as if_exec_fails:
            if not request.is_quiet:
                run = watcher.start()
                if_exec_fails.callback(watcher.stop, run)
                environment["STEADYFS_RUN"] = run.name
            for ignored in (signal.SIGPIPE, signal.SIGXFSZ):  # by Python, and the command would inherit that
                signal.signal(ignored, signal.SIG_DFL)
            os.execvpe(request.command[0], request.command, environment)

    def _look_for(path: str) -> int | None:
        """0, an errno, or None for no answer.

        It is asked in another process, as a thread that is stuck on the mount could keep this one from its exec.
        """
        answers, answer = os.pipe()
        asker = os.fork()
        if not asker:
            try:
                watcher.close_all_but(answer)
                os.write(answer, bytes([_errno_of_stat(path)]))
            finally:
                os._exit(0)
        os.close(answer)
        with open(answers, "rb", buffering=0) as pipe:
            if not select.select([pipe], [], [], _PATIENCE)[0]:
                os.kill(asker, signal.SIGKILL)
                return None
            watcher.reap(asker)
            return next(iter(pipe.read(1)), None)
