"""Random file operations, from one or two processes, done both plainly and under `install`."""

import contextlib
import hashlib
import json
import os
import random
import subprocess
import sys

from .rigs import actor

FILES = ["a", "b", "c", "d/a", "e/a"]
FOLDERS = ["d", "e"]
ODD = ["a/.", "a/", "a/x", "d/.", "d/../a", "missing/../a", "."]
SIZES = [0, 1, 100, 70_000, 1_200_000]


def operations(rng, count, has_links):
    def file():
        return rng.choice(FILES)

    def anything():
        return rng.choice(FILES + FOLDERS + ODD)

    def slot():
        return rng.randrange(3)

    def size():
        return rng.choice(SIZES)

    def mode():
        return rng.choice([0o600, 0o640, 0o644])

    weighted = [
        (3, lambda: ["write", file(), "wb", 0, size(), rng.random()]),
        (2, lambda: ["write", file(), "ab", 0, size() // 10, rng.random()]),
        (2, lambda: ["write", file(), "r+b", size(), size() // 10, rng.random()]),
        (2, lambda: ["replace", file(), size(), rng.random()]),
        (1, lambda: ["truncate", file(), size()]),
        (2, lambda: ["rename", *rng.sample(rng.choice([FILES, FILES, FOLDERS]), 2)]),
        (1, lambda: ["remove", file()]),
        (has_links, lambda: ["link", file(), file()]),
        (1, lambda: ["symlink", file(), file()]),
        (1, lambda: ["chmod", file(), mode()]),
        (1, lambda: [rng.choice(["mkdir", "rmdir"]), rng.choice(FOLDERS)]),
        (4, lambda: [rng.choice(["listdir", "stat", "exists", "read_file"]), anything()]),
        (3, lambda: ["read_file", file()]),
        (6, lambda: ["open", slot(), file(), rng.choice([0, 0, 512])]),
        (1, lambda: ["close", slot()]),
        (10, lambda: ["read", slot(), rng.choice([-1, 1, 50, 5000, 300_000])]),
        (1, lambda: ["readline", slot()]),
        (4, lambda: ["seek", slot(), rng.choice([0, 0, -10, size()]), rng.choice([0, 0, 1, 2])]),
        (1, lambda: ["pread", slot(), 1000, size()]),
        (3, lambda: [rng.choice(["mmap", "fstat", "fstat", "fsync", "unlock"]), slot()]),
        (1, lambda: ["fchmod", slot(), mode()]),
        (1, lambda: ["lock", slot(), rng.random() < 0.5]),
    ]
    weights, makers = zip(*weighted, strict=True)
    yield ["mkdir", "d"]
    yield from (["write", name, "wb", 0, size(), rng.random()] for name in FILES[:4])
    yield from (make() for make in rng.choices(makers, weights, k=count))


def left_behind(folder):
    found = {}
    for path in sorted(folder.rglob("[!.]*")):
        name = str(path.relative_to(folder))
        if path.is_symlink():
            found[name] = os.path.relpath(path.readlink(), folder)
        elif path.is_file():
            found[name] = path.stat().st_mode, hashlib.md5(path.read_bytes()).hexdigest()
    return found


def do(process, operation):
    print(json.dumps(operation), file=process.stdin, flush=True)
    return json.loads(process.stdout.readline())


def compare(root, seeds, count=150, is_fuse=False):
    """Even seeds use one process on each side, and odd ones two.

    On FUSE there are no hard links: to the kernel each name is a file of its own, and so plain reads are stale. And a
    process looks at its open files before another removes one, for want of which it would miss a write before that.
    """
    with contextlib.ExitStack() as stack:

        def start(*arguments):
            command = [sys.executable, "-P", actor.__file__, *arguments]
            return stack.enter_context(subprocess.Popen(command, stdin=-1, stdout=-1, text=True))

        sides = {"plain": [start(), start()], "installed": [start(root), start(root)]}
        for seed in seeds:
            rng = random.Random(seed)
            for side, processes in sides.items():
                (root / f"{side}-{seed}").mkdir()
                for process in processes:
                    assert do(process, ["chdir", str(root / f"{side}-{seed}")]) is None
            history = []
            for operation in operations(rng, count, has_links=not is_fuse):
                who = rng.randrange(1 + seed % 2)
                if is_fuse and operation[0] in ("remove", "rename", "replace"):
                    assert do(sides["installed"][1 - who], ["peek"]) == do(sides["plain"][1 - who], ["peek"])
                plain, installed = (do(processes[who], operation) for processes in sides.values())
                history.append(f"{who} {operation} {plain}")
                assert installed == plain, "\n".join([f"seed {seed}, under install: {installed}", *history[-40:]])
            for process in (*sides["plain"], *sides["installed"]):
                do(process, ["close_all"])
            assert left_behind(root / f"installed-{seed}") == left_behind(root / f"plain-{seed}")
