"""Unedited training stacks and scans, plainly and under `steadyfs run`. It needs the environment of `make test-stacks`.

python -m benchmarks.stacks [--latency MS] [--batch-size N] [NAME ...]
python -m benchmarks.stacks scans
"""

import argparse
import statistics
import subprocess
import sys
import time

from tests.stacks import data
from tests.stacks.driver import running
from tests.stacks.programs import EPOCHS, PROGRAMS
from tests.support import isolated_environment, write

from . import common
from .interfaces import spell

SCAN = """
import glob, os, pathlib, resource, sys, time, zlib
{imports}
root = sys.argv[1]
began = time.perf_counter()
found = {scan}
print(time.perf_counter() - began, zlib.crc32(repr(found).encode()))
"""
SCANS = {
    "`ImageFolder`": ("from torchvision import datasets", "datasets.ImageFolder(root).samples"),
    "`glob`, recursive": ("", "glob.glob(root + '/**/*.jpg', recursive=True)"),
    "`os.walk`": ("", "list(os.walk(root))"),
    "`Path.rglob`": ("", "list(pathlib.Path(root).rglob('*.jpg'))"),
}


def stage_times(name, root, folder, batch_size, under_run):
    """Start-up, the first epoch, and the quickest later one."""
    with running(name, root, folder, batch_size, under_run) as program:
        start, cold, *warm = [max(rank["seconds"] for rank in program.stage()) for _ in range(1 + EPOCHS)]
        program.finish()
    return start, cold, min(warm)


def stacks(scratch, names, latency, batch_size):
    data.make_all(common.fresh(scratch / "source"))
    print("| | Start-up | First epoch | Later epoch |\n|---|---|---|---|")
    with common.Mount(scratch / "source", latency_us=int(latency * 1000)) as mount:
        for name in names:
            plain, ours = (stage_times(name, mount.path, scratch / f"{name}-{run}", batch_size, run) for run in (0, 1))
            cells = [f"{spell(mine)} ({theirs / mine:.1f})" for mine, theirs in zip(ours, plain, strict=True)]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


def scans(scratch):
    def python(*arguments, under_run):
        launcher = [sys.executable, "-m", "steadyfs", "run", "--quiet", "--root", mount.path] * under_run
        command = [*launcher, sys.executable, "-c", *arguments]
        return subprocess.check_output(command, text=True, env=isolated_environment(scratch))

    def start_up(under_run):
        began = time.perf_counter()
        python("pass", under_run=under_run)
        return time.perf_counter() - began

    for number in range(10_000):
        write(scratch / f"source/n{number % 1000:08d}/{number}.jpg", b"")
    print("| | steadyfs | Plainly | Times as fast |\n|---|---|---|---|")
    with common.Mount(scratch / "source", latency_us=3000) as mount:
        for name, (imports, scan) in SCANS.items():
            script = SCAN.format(imports=imports, scan=scan)
            plain, *rounds = (python(script, mount.path, under_run=run).split() for run in (0, 1, 1, 1))
            assert {answer for _, answer in rounds} == {plain[1]}
            ours, theirs = statistics.median(float(seconds) for seconds, _ in rounds), float(plain[0])
            print(f"| {name} | {spell(ours)} | {spell(theirs)} | {theirs / ours:.1f} |", flush=True)
        theirs, ours = (statistics.median(start_up(run) for _ in range(15)) for run in (0, 1))
        print(f"| A Python that does nothing | {spell(ours)} | {spell(theirs)} | |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", default=list(PROGRAMS))
    parser.add_argument("--latency", type=float, default=3)
    parser.add_argument("--batch-size", type=int, default=8)
    options = parser.parse_args()
    with common.workspace() as scratch:
        if options.names == ["scans"]:
            scans(scratch)
        else:
            stacks(scratch, options.names, options.latency, options.batch_size)
