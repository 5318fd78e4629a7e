"""The working tree beside another commit: the median, over paired rounds, of its time as a multiple of that one's."""

import argparse
import contextlib
import json
import os
import random
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import steadyfs

from . import common

ROOT = Path(__file__).parent.parent
COUNTS = {"photos": 384, "thumbnails": 2048}

# Each of these runs in a process that has imported one side's steadyfs, and returns seconds by name.


def epochs(kind, root, names, scratch):
    import torch

    from .epochs import Images, epoch

    torch.set_num_threads(1)
    common.fresh_cache(scratch)
    dataset = Images(root, names, kind, steadyfs.open_image)
    run = partial(epoch, dataset, steadyfs.torch.DataLoader, batch_size=64, num_workers=2)
    return {f"Cold epoch, {kind}": run(), f"Warm epoch, {kind}": run()}


def prewarm(kind, root, names, scratch):
    common.fresh_cache(scratch)
    began = time.perf_counter()
    steadyfs.prewarm(root)
    return {f"Prewarm, {kind}": time.perf_counter() - began}


def hits(kind, root, names, scratch):
    paths = [os.path.join(root, name) for name in names[:1000]]
    common.fresh_cache(scratch, revalidate="never")
    steadyfs.prewarm(paths)

    def one_pass():
        began = time.perf_counter()
        for path in paths:
            steadyfs.read_bytes(path)
        return (time.perf_counter() - began) / len(paths)

    return {f"One hit, {kind}": statistics.median(one_pass() for _ in range(9))}


MEASURES = {measure.__name__: measure for measure in (epochs, prewarm, hits)}


def serve():
    for line in sys.stdin:
        measure, kind, root, names, scratch = json.loads(line)
        print(json.dumps(MEASURES[measure](kind, root, names, Path(scratch))), flush=True)


@contextlib.contextmanager
def side(source, scratch):
    """A function that measures with the steadyfs in `source`."""
    subprocess.run([sys.executable, "-m", "compileall", "-q", source], check=True)
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(source), str(ROOT)])}
    command = [sys.executable, "-c", "import benchmarks.compare as compare; compare.serve()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment) as child:

        def measure(*request):
            print(json.dumps([*request, str(scratch)]), file=child.stdin, flush=True)
            return json.loads(child.stdout.readline())

        yield measure


def paired(ours, theirs, request, rounds):
    """Rows of a table. The first round is left out, as it imports code and touches new memory."""
    results = {ours: [], theirs: []}
    for _ in range(rounds + 1):
        for measure in random.sample([ours, theirs], 2):
            results[measure].append(measure(*request))
    for name in results[ours][0]:
        new, old = ([times[name] for times in results[measure][1:]] for measure in (ours, theirs))
        ratio = statistics.median(a / b for a, b in zip(new, old, strict=True))
        yield name, f"{statistics.median(old):.3g} s", f"{statistics.median(new):.3g} s", f"{ratio:.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("measures", nargs="*", default=list(MEASURES), help=", ".join(MEASURES))
    parser.add_argument("--kinds", nargs="+", default=list(COUNTS))
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_intermixed_args()
    with common.workspace() as work:
        archive = subprocess.check_output(["git", "archive", arguments.commit, "src"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", work], input=archive, check=True)
        names = {kind: common.make_images(work / kind, kind, COUNTS[kind]) for kind in arguments.kinds}
        time.sleep(2)  # a file that has just changed costs a further round trip
        rows = []
        with side(ROOT / "src", work / "ours") as ours, side(work / "src", work / "theirs") as theirs:
            for kind in arguments.kinds:
                with common.Mount(work / kind, latency_us=2000) as mount:
                    for measure in arguments.measures:
                        rows += paired(ours, theirs, (measure, kind, str(mount.path), names[kind]), arguments.rounds)
        common.print_table(["", arguments.commit, "Now", "Multiple"], rows)


if __name__ == "__main__":
    main()
