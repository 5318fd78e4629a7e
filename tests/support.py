"""What the tests share, beside fixtures."""

import io
import json
import os
import random
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
from PIL import Image

from steadyfs import _runtime
from steadyfs._base.clock import Clock
from steadyfs._cache.disk import Disk
from steadyfs._cache.store import Store
from steadyfs._source.mount import descriptors

ROOT = Path(__file__).parent.parent
KB, MB = 1000, 1000_000
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")


class SkippingClock:
    """Real time, and whatever has been skipped."""

    def __init__(self, skipped=0):
        self.skipped = skipped
        self.sleep = time.sleep

    def monotonic(self):
        return time.monotonic() + self.skipped

    def time(self):
        return time.time() + self.skipped

    def skip(self, seconds):
        self.skipped += seconds


def new_job(clock=None, disk=None):
    """Start over, as a new program would: no settings, counters, routes or memory of mounts. Returns the clock."""
    flush()
    # The old job must seem ended although this process lives on, so jobs here have no process id: only their locks.
    _runtime.start_over(f"{2**22 + 1}-{time.time_ns()}", clock or Clock(), disk or Disk())
    return clock


def flush():
    """Wait for this process's queued writes to the cache, before looking at that from outside."""
    if runtime := _runtime.existing_runtime():
        runtime.cache.flush()


def open_store():
    """The cache's files, as the commands open them."""
    flush()
    runtime = _runtime.current_runtime()
    return Store(runtime.cache.folder, runtime.location.settings, Disk(), Clock())


def isolated_environment(folder):
    """For a process that outlasts one test: its own cache, and none of the user's settings."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("STEADYFS_")}
    for name in ("STEADYFS_RUNTIME_DIR", "STEADYFS_CACHE_DIR", "XDG_CONFIG_HOME", "XDG_CONFIG_DIRS"):
        environment[name] = str(folder / name)
    paths = filter(None, [str(ROOT), environment.get("PYTHONPATH")])
    return environment | {"STEADYFS_CACHE_MIN_FREE": "0", "PYTHONPATH": os.pathsep.join(paths)}


def make_files(folder, count, size=20 * KB, seed=0, prefix=""):
    """Files of random bytes, by name."""
    rng = random.Random(seed)
    files = {f"{prefix}{number:04d}.bin": rng.randbytes(size) for number in range(count)}
    for name, data in files.items():
        write(folder / name, data)
    return files


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def picture(seed=0, size=(48, 32), mode="RGB"):
    return Image.frombytes("RGB", size, random.Random(seed).randbytes(size[0] * size[1] * 3)).convert(mode)


def encoded(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def rewrite_keeping_size_and_mtime(path, data):
    before = path.stat()
    with path.open("r+b") as file:
        file.write(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def until(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return result


def start(code, *args, **options):
    """A Python process that is a job of its own."""
    flush()
    command = [sys.executable, "-c", "import os, sys, steadyfs\n" + textwrap.dedent(code), *map(str, args)]
    return subprocess.Popen(command, text=True, **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options})


def finish(child, seconds=120):
    try:
        out, errors = child.communicate(timeout=seconds)
    finally:
        child.kill()
    assert child.returncode == 0, errors
    return out


def python(code, *args, **options):
    return finish(start(code, *args, **options))


def command(*args, expect=0, **options):
    flush()
    argv = [sys.executable, "-m", "steadyfs", *map(str, args)]
    done = subprocess.run(argv, capture_output=True, text=True, errors="surrogateescape", timeout=150, **options)
    assert done.returncode == expect, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done


def report(*args, **options):
    return json.loads(command(*args, "--json", **options).stdout)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def files_in(folder):
    flush()
    return sorted(path for path in Path(folder).rglob("*") if path.is_file())


def disk_use(folder):
    flush()
    sizes = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            try:
                found = os.stat(os.path.join(parent, name))
            except FileNotFoundError:
                continue
            on_disk = found.st_blocks * 512 if hasattr(found, "st_blocks") else found.st_size
            sizes += (on_disk if "copies" in parent else max(found.st_size, on_disk)) * ("trees" not in parent)
    return sizes


def leftovers():
    """Whatever this process still holds although nothing is being read."""
    runtime = _runtime.current_runtime()
    sources, store = runtime.sources.all(), runtime.cache.store()
    found = {
        "slots": [slot for source in sources for slot in source.limiter.held],
        "busy threads": sum(source.pool.busy_threads for source in sources),
        "descriptors": descriptors.held(),
        "locks": store.index.file.held if store else [],
        "temporary files": list(Path(runtime.cache.folder).glob("loan-*")),
    }
    return {kind: held for kind, held in found.items() if held}


def assert_nothing_left():
    flush()
    deadline = time.monotonic() + 5
    while leftovers() and time.monotonic() < deadline:
        time.sleep(0.005)
    assert not leftovers(), f"left over: {leftovers()}"
