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

from steadyfs._base import handover
from steadyfs._read import process
from steadyfs._source import descriptors

ROOT = Path(__file__).parent.parent
KB, MB = 1000, 1000_000
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")


def new_job():
    """Start over, as a new program would: no settings, counters, routes or memory of mounts."""
    # The old job must seem ended although this process lives on, so jobs here have no process id: only their locks.
    for old in filter(None, [process._current, process._before]):
        for number in list(getattr(old.job._own.page.file, "_held", ())):
            old.job._own.page.unlock(number)
    handover.arrive({"job": f"{2**22 + 1}-{time.time_ns()}"})
    process._inherited.clear()
    process._before = None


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
    return sorted(path for path in Path(folder).rglob("*") if path.is_file())


def disk_use(folder):
    sizes = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            try:
                found = os.stat(os.path.join(parent, name))
            except FileNotFoundError:
                continue
            sizes += max(found.st_size, getattr(found, "st_blocks", 0) * 512)
    return sizes


def leftovers():
    """Whatever this process still holds although nothing is being read."""
    owner = process.current()
    sources, store = list(owner.router._sources.values()), owner.cache._store
    found = {
        "slots": [slot for source in sources for slot in source.slots.held],
        "busy threads": sum(source.pool._threads - len(source.pool._idle) for source in sources),
        "descriptors": list(descriptors._open),
        "locks": list(store.index.file._held) if store else [],
        "temporary files": list(Path(owner.cache.folder).glob("loan-*")),
    }
    return {kind: held for kind, held in found.items() if held}


def assert_nothing_left():
    deadline = time.monotonic() + 5
    while leftovers() and time.monotonic() < deadline:
        time.sleep(0.005)
    assert not leftovers(), f"left over: {leftovers()}"
