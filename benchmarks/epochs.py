"""The standard workload: shuffled epochs from a mount, as a share of the same epoch from the local disk."""

import argparse
import contextlib
import io
import os
import shutil
import statistics
import subprocess
import sys
import time
import warnings
from dataclasses import dataclass, field
from functools import partial

import diskcache
import fsspec
import torch
from PIL import Image
from torchvision.transforms import v2

import steadyfs

from . import chart, common

COUNTS = {"photos": 2048, "thumbnails": 4096}
TRANSFORMS = {"photos": v2.RandomResizedCrop(224), "thumbnails": v2.RandomHorizontalFlip()}


class Images(torch.utils.data.Dataset):
    def __init__(self, root, names, kind, opener):
        self.root, self.names, self.opener, self.transform = str(root), names, opener, TRANSFORMS[kind]

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        image = self.opener(os.path.join(self.root, self.names[index])).convert("RGB")
        return v2.functional.pil_to_tensor(self.transform(image)), index


def epoch(dataset, loader=torch.utils.data.DataLoader, **options):
    began = time.perf_counter()
    seen = sum(len(batch[1]) for batch in loader(dataset, shuffle=True, **options))
    assert seen == len(dataset)
    return time.perf_counter() - began


# Each reader gives, for a mount and a scratch folder, the root to read from and the function that opens an image.


@contextlib.contextmanager
def pillow(mount, scratch):
    yield mount, Image.open


@contextlib.contextmanager
def steady(mount, scratch, **settings):
    common.fresh_cache(scratch, **settings)
    yield mount, steadyfs.open_image


@contextlib.contextmanager
def fsspec_cache(protocol, mount, scratch, **options):
    fs = fsspec.filesystem(protocol, target_protocol="file", cache_storage=str(common.fresh(scratch)), **options)

    def opener(path):
        with fs.open(path) as file:
            return Image.open(io.BytesIO(file.read()))

    yield mount, opener


@contextlib.contextmanager
def disk_cache(mount, scratch):
    def opener(path):
        if (data := cache.get(path)) is None:
            with open(path, "rb") as file:
                cache[path] = data = file.read()
        return Image.open(io.BytesIO(data))

    with diskcache.Cache(common.fresh(scratch)) as cache:
        yield mount, opener


@contextlib.contextmanager
def rclone(mount, scratch):
    point = common.fresh(common.fresh(scratch) / "point")
    options = ["--config", "", "--read-only", "--vfs-cache-mode", "full", "--cache-dir", scratch / "cache", "--quiet"]
    with subprocess.Popen(["rclone", "mount", mount, point, *options]) as server:
        try:
            while not os.path.ismount(point) and server.poll() is None:
                time.sleep(0.05)
            yield point, Image.open
        finally:
            server.terminate()


@dataclass
class Case:
    name: str
    reader: object
    ahead: bool = False
    kinds: tuple = tuple(COUNTS)
    loader: dict = field(default_factory=dict)
    baseline: dict = field(default_factory=dict)  # the local epoch's loader options
    knobs: dict = field(default_factory=dict)
    local: bool = False


def peers():
    yield Case("`Image.open`", pillow)
    yield Case("`Image.open`, 16 workers", pillow, loader={"num_workers": 16})
    yield Case("fsspec simplecache", partial(fsspec_cache, "simplecache"))
    yield Case(
        "fsspec filecache, `check_files`", partial(fsspec_cache, "filecache", check_files=True), kinds=("photos",)
    )
    yield Case("diskcache", disk_cache)
    if shutil.which("rclone"):
        yield Case("rclone mount", rclone, kinds=("photos",))
    yield Case("`steadyfs.open_image` alone", steady)
    yield from headline()


def headline():
    yield Case("steadyfs loader", steady, ahead=True)
    yield Case('steadyfs loader, `revalidate = "never"`', partial(steady, revalidate="never"), ahead=True)


def conditions():
    case = partial(Case, reader=steady, ahead=True, kinds=("photos",))
    yield case("Batches of 2", loader={"batch_size": 2}, baseline={"batch_size": 2})
    yield case("No workers", loader={"num_workers": 0}, baseline={"num_workers": 0})
    yield case("20 ms a round trip", knobs={"latency_us": 20_000})
    yield case("5% of round trips fail with errno 121", knobs={"error_ppm": 50_000})
    yield case("Room for half the data", reader=partial(steady, cache_max_size="105MB"))
    yield case("A local folder, `Image.open` in both loaders", reader=pillow, local=True, kinds=tuple(COUNTS))


def measure(case, kind, names, folder, scratch):
    """One round: the cold and the warm epoch, each as a share of the local epochs on either side."""
    options = {"batch_size": 64, "num_workers": 2}
    local = partial(epoch, Images(folder, names, kind, Image.open), **{**options, **case.baseline})
    loader = steadyfs.torch.DataLoader if case.ahead else torch.utils.data.DataLoader
    with common.Mount(folder, **{"latency_us": 2000, **case.knobs}) as mount:
        before = local()
        with case.reader(folder if case.local else mount.path, scratch) as (root, opener):
            dataset = Images(root, names, kind, opener)
            cold, warm = (epoch(dataset, loader, **{**options, **case.loader}) for _ in range(2))
        baseline = (before + local()) / 2
    return baseline / cold, baseline / warm


UNEDITED = """
import sys, time, torch
from torchvision import datasets
from torchvision.transforms import v2
torch.set_num_threads(1)
dataset = datasets.ImageFolder(sys.argv[1], v2.Compose([v2.RandomResizedCrop(224), v2.PILToTensor()]))
began = time.perf_counter()
for batch in torch.utils.data.DataLoader(dataset, 64, shuffle=True, num_workers=2, multiprocessing_context="fork"):
    pass
print(time.perf_counter() - began)
"""


def unedited(folder, scratch):
    """A cold epoch of an `ImageFolder` script under `steadyfs run`, as a share of the same script on the local disk."""
    environment = {**os.environ, "STEADYFS_CACHE_DIR": str(common.fresh(scratch)), "STEADYFS_CACHE_MIN_FREE": "0"}

    def seconds(root, *runner):
        return float(subprocess.check_output([*runner, sys.executable, "-c", UNEDITED, root], env=environment))

    with common.Mount(folder, latency_us=2000) as mount:
        before = seconds(folder)
        cold = seconds(mount.path, sys.executable, "-m", "steadyfs", "run", "--root", mount.path, "--")
        return ((before + seconds(folder)) / 2 / cold,)


def weak_server(names, folder, scratch):
    """With eight handles: how many times as fast as `Image.open` a cold epoch is, and the opens refused in 100."""
    options = {"batch_size": 64, "num_workers": 2}
    with common.Mount(folder, latency_us=2000, handle_limit=8) as mount:
        plain = epoch(Images(mount.path, names, "photos", Image.open), **options)
        mount.reset_counters()
        common.fresh_cache(scratch)
        ours = epoch(Images(mount.path, names, "photos", steadyfs.open_image), steadyfs.torch.DataLoader, **options)
        counters = mount.counters()
    return plain / ours, 100 * counters["faults"] / counters["opens"]


def medians(run, rounds):
    return list(map(statistics.median, zip(*(run() for _ in range(rounds)), strict=True)))


def others(names, work, rounds):
    places = work / "photos", work / "scratch"
    (share,) = medians(partial(unedited, *places), rounds)
    yield "An unedited `ImageFolder` script under `steadyfs run`", f"{share:.2f} of local speed"
    times, refused = medians(partial(weak_server, names, *places), rounds)
    yield "A server that allows 8 open files", f"{times:.1f} times `Image.open`; {refused:.1f}% of opens refused"


def main():
    groups = {"peers": peers, "headline": headline, "conditions": conditions}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", default=["peers", "conditions", "others"], help=", ".join(groups))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", help="where to draw the peers' results")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "This DataLoader will create")
    torch.set_num_threads(1)
    with common.workspace() as work:
        names = {kind: common.make_images(work / kind, kind, count) for kind, count in COUNTS.items()}
        for kind in COUNTS:  # a first round is slow: untouched memory, and code that is yet to be imported
            measure(next(headline()), kind, names[kind], work / kind, work / "scratch")
        for group in arguments.groups:
            if group == "others":
                common.print_table(["Photos, cold", ""], others(names["photos"], work, arguments.rounds))
                continue
            results = {}
            for case in groups[group]():
                shares = results[case.name] = []
                for kind in COUNTS:
                    run = partial(measure, case, kind, names[kind], work / kind, work / "scratch")
                    shares += medians(run, arguments.rounds) if kind in case.kinds else (None, None)
            columns = [f"{kind.capitalize()}, {state}" for kind in COUNTS for state in ("cold", "warm")]
            rows = [[name, *(f"{share:.2f}" if share else "" for share in shares)] for name, shares in results.items()]
            common.print_table(["Share of local speed", *columns], rows)
            if group == "peers" and arguments.chart:
                chart.draw(results, arguments.chart)


if __name__ == "__main__":
    main()
