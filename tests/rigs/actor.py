"""A process that does file operations on request, and prints what came of each. With a root, it installs steadyfs."""

import fcntl
import hashlib
import json
import mmap
import os
import random
import sys

files = {}


def data(size, seed):
    return random.Random(seed).randbytes(size)


def digest(content):
    return [len(content), hashlib.md5(content).hexdigest()]


def described(found):
    is_file = found.st_mode >> 12 == 8
    return [found.st_mode, found.st_size if is_file else 0]


def write(path, mode, offset, size, seed):
    with open(path, mode) as file:
        file.seek(offset)
        file.write(data(size, seed))


def replace(path, size, seed):
    write(path + ".new", "wb", 0, size, seed)
    os.replace(path + ".new", path)


def read_file(path):
    with open(path, "rb") as file:
        return digest(file.read())


def open_file(slot, path, buffering):
    close(slot)
    files[slot] = open(path, "rb", buffering)  # noqa: SIM115
    return files[slot].name == path


def close(slot):
    if slot in files:
        files.pop(slot).close()


def close_all():
    for slot in list(files):
        close(slot)


def mapped(slot):
    with mmap.mmap(files[slot].fileno(), 0, access=mmap.ACCESS_READ) as memory:
        return digest(memory[:])


def lock(slot, is_exclusive):
    fcntl.flock(files[slot], fcntl.LOCK_NB | (fcntl.LOCK_EX if is_exclusive else fcntl.LOCK_SH))


OPERATIONS = {
    "write": write,
    "replace": replace,
    "truncate": os.truncate,
    "rename": lambda old, new: os.rename(old, new),
    "remove": lambda path: os.remove(path),
    "link": lambda old, new: os.link(old, new),
    "symlink": lambda old, new: os.symlink(os.path.abspath(old), new),
    "chmod": lambda path, mode: os.chmod(path, mode),
    "mkdir": os.mkdir,
    "rmdir": os.rmdir,
    "chdir": os.chdir,
    "listdir": lambda path: sorted(name for name in os.listdir(path) if not name.startswith(".")),
    "stat": lambda path: described(os.stat(path)),
    "exists": lambda path: [test(path) for test in (os.path.exists, os.path.isfile, os.path.isdir, os.path.islink)],
    "read_file": read_file,
    "open": open_file,
    "peek": lambda: [len(os.pread(file.fileno(), 1, 0)) for file in files.values()],
    "close": close,
    "close_all": close_all,
    "read": lambda slot, size: digest(files[slot].read(size)),
    "readline": lambda slot: digest(files[slot].readline(300)),
    "seek": lambda slot, offset, whence: files[slot].seek(offset, whence),
    "pread": lambda slot, size, offset: digest(os.pread(files[slot].fileno(), size, offset)),
    "mmap": mapped,
    "fstat": lambda slot: described(os.fstat(files[slot].fileno())),
    "fchmod": lambda slot, mode: os.fchmod(files[slot].fileno(), mode),
    "fsync": lambda slot: os.fsync(files[slot]),
    "lock": lock,
    "unlock": lambda slot: fcntl.flock(files[slot].fileno(), fcntl.LOCK_UN),
}


def main():
    if sys.argv[1:]:
        import steadyfs

        steadyfs.install(sys.argv[1])
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        try:
            answer = OPERATIONS[name](*arguments)
        except (OSError, KeyError, ValueError) as error:
            answer = [type(error).__name__, getattr(error, "errno", None)]
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
