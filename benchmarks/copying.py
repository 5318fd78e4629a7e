"""Whole processes side by side: `steadyfs prewarm` against parallel copies, and one large file against `cp`."""

import argparse
import hashlib
import os
import random
import shlex
import shutil
import statistics
import subprocess
import sys
import time

from . import common

STREAM = """
import hashlib, sys, steadyfs
digest = hashlib.sha1()
with steadyfs.open(sys.argv[1]) as file:
    while chunk := file.read(1 << 20):
        digest.update(chunk if sys.argv[2:] else b"")
print(digest.hexdigest(), int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) // 1000)
"""
FIRST = "import sys, steadyfs; steadyfs.open(sys.argv[1]).read(4096)"


def run(argv, scratch):
    """Seconds and output, starting with an empty destination and no writes pending."""
    environment = {**os.environ, "STEADYFS_CACHE_DIR": str(common.fresh(scratch)), "STEADYFS_CACHE_MIN_FREE": "0"}
    os.sync()
    began = time.perf_counter()
    out = subprocess.check_output(argv, env=environment, text=True)
    return time.perf_counter() - began, out


def medians(commands, scratch, rounds):
    times = [{name: run(argv, scratch)[0] for name, argv in commands.items()} for _ in range(rounds + 1)][1:]
    return {name: statistics.median(one[name] for one in times) for name in commands}


def many_files(work, rounds):
    for kind, count in {"photos": 8000, "thumbnails": 20_000}.items():
        common.make_images(work / kind, kind, count)
        with common.Mount(work / kind, latency_us=2000) as mount:
            to = work / "to"
            source, target = shlex.quote(str(mount.path)), shlex.quote(str(to))
            folders = f"find . -type d | (cd {target} && xargs mkdir -p)"
            copy = f"cd {source} && {folders} && find . -type f | xargs -P64 -n64 cp --parents -t {target}"
            commands = {
                "steadyfs": [sys.executable, "-m", "steadyfs", "prewarm", mount.path],
                "`xargs -P64 cp`": ["sh", "-c", copy],
            }
            if shutil.which("rclone"):
                commands["`rclone copy --transfers 64`"] = [
                    "rclone",
                    "copy",
                    "--config=",
                    "--transfers=64",
                    mount.path,
                    to,
                ]
            times = medians(commands, to, rounds)
        ours = times.pop("steadyfs")
        peers = ", ".join(
            f"{name} {count / seconds:,.0f} ({seconds / ours:.2f} times)" for name, seconds in times.items()
        )
        yield f"{count:,} {kind}, files a second", f"{count / ours:,.0f}", peers


def one_large_file(work, rounds):
    digest, rng = hashlib.sha1(), random.Random(0)
    with (common.fresh(work / "large") / "file").open("wb") as file:
        for _ in range(200):
            digest.update(chunk := rng.randbytes(10**7))
            file.write(chunk)
    with common.Mount(work / "large", latency_us=2000) as mount:
        path, to = mount.path / "file", work / "to"
        commands = {
            "stream": [sys.executable, "-c", STREAM, path],
            "cp": ["cp", path, to],
            "first": [sys.executable, "-c", FIRST, path],
        }
        times = medians(commands, to, rounds)
        yield (
            "Reading 2 GB",
            f"{times['stream']:.1f} s",
            f"`cp` {times['cp']:.1f} s ({times['cp'] / times['stream']:.2f} times)",
        )
        yield "Its first 4 kB, start-up included", f"{times['first']:.2f} s", ""
        mount.set(error_ppm=50_000)
        seconds, out = run([*commands["stream"], "checked"], to)
        assert out.split()[0] == digest.hexdigest()
        yield "2 GB with 5% of round trips failing", f"{seconds:.1f} s, right, in {out.split()[1]} MB", ""


def main():
    parts = {"many": many_files, "large": one_large_file}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with common.workspace() as work:
        rows = (row for part in arguments.parts for row in parts[part](work, arguments.rounds))
        common.print_table(["", "steadyfs", "Beside it"], rows)


if __name__ == "__main__":
    main()
