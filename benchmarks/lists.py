"""The CPU time and peak memory of reading long lists as `prewarm --from-file` does, without fetching their files."""

import gzip
import json
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import pyarrow
import pyarrow.parquet

from . import common

COCO_IMAGES = 118_000
COCO_ANNOTATIONS = 860_000
LINES = 10_000_000
EXISTING = 40  # the first names are looked up
# Not ru_maxrss, which begins at the size of the process that started this one.
READ = """
import json, re, sys, time, steadyfs
from steadyfs._prewarm.lists import ListOptions, PathList
name, root, column = sys.argv[1:]
with steadyfs.open(name) as file:
    paths = sum(1 for _ in PathList(name, ListOptions(root, column or None), sys.exit).read(file))
peak_kib = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
print(json.dumps({"paths": paths, "seconds": time.process_time(), "peak": peak_kib * 1024}))
"""


class Case(NamedTuple):
    title: str
    file: Path
    paths: int
    column: str = ""


def image_name(number):
    return f"{number:012d}.jpg"


def write_coco(path):
    """On one line, and with the fields of instances_train2017.json."""
    rng = random.Random(0)
    outlines = [json.dumps([[round(rng.uniform(0, 640), 2) for _ in range(45)]]) for _ in range(1000)]
    images = [
        {
            "license": 1,
            "file_name": image_name(number),
            "coco_url": f"http://images.cocodataset.org/train2017/{image_name(number)}",
            "height": 480,
            "width": 640,
            "date_captured": "2013-11-14 11:18:45",
            "flickr_url": f"http://farm4.staticflickr.com/3153/{number:010d}_164f0c0b83_z.jpg",
            "id": number,
        }
        for number in range(COCO_IMAGES)
    ]
    with path.open("w") as file:
        file.write(f'{{"info": {{"year": 2017}}, "images": {json.dumps(images)}, "annotations": [')
        for number in range(COCO_ANNOTATIONS):
            file.write(", " if number else "")
            file.write(f'{{"segmentation": {outlines[number % 1000]}, "area": 2765.1486500000005, "iscrowd": 0, ')
            file.write(f'"image_id": {number % COCO_IMAGES}, "bbox": [199.84, 200.46, 77.71, 70.88], ')
            file.write(f'"category_id": 58, "id": {number}}}')
        file.write("]}")
    return path


def write_lines(path, template, count=LINES):
    with path.open("w") as file:
        file.writelines(template % image_name(number) for number in range(count))
    return path


def write_parquet(path):
    names = pyarrow.array(map(image_name, range(LINES)), pyarrow.string(), size=LINES)
    pyarrow.parquet.write_table(pyarrow.table({"path": names}), path)
    return path


def gzipped(path):
    packed = path.with_name(path.name + ".gz")
    with path.open("rb") as plain, gzip.open(packed, "wb", compresslevel=1) as file:
        shutil.copyfileobj(plain, file)
    return packed


def cases(work):
    yield Case("One line", write_lines(work / "one.txt", "%s\n", count=1), 1)
    yield Case("COCO", write_coco(work / "coco.json"), COCO_IMAGES, "file_name")
    lines = write_lines(work / "lines.txt", "%s\n")
    yield Case("A name on each line", lines, LINES)
    yield Case("The same, gzipped", gzipped(lines), LINES)
    yield Case("Parquet", write_parquet(work / "table.parquet"), LINES, "path")
    yield Case("CSV", write_lines(work / "table.csv", "%s,7\n"), LINES, "1")
    yield Case("JSON Lines", write_lines(work / "rows.jsonl", '{"path": "%s", "label": 7}\n'), LINES, "path")


def measure(case, root):
    result = json.loads(subprocess.check_output([sys.executable, "-c", READ, case.file, root, case.column]))
    assert result["paths"] == case.paths
    size = f"{case.file.stat().st_size / 1e6:,.0f} MB"
    return [case.title, f"{case.paths:,}", size, f"{result['seconds']:.1f} s", f"{result['peak'] / 1e6:,.0f} MB"]


def main():
    with tempfile.TemporaryDirectory(prefix="steadyfs-bench-", dir="/var/tmp") as folder:
        work = Path(folder)
        for number in range(EXISTING):
            (work / image_name(number)).touch()
        rows = (measure(case, work) for case in cases(work))
        common.print_table(["List", "Paths", "Size", "CPU time", "Peak memory"], rows)


if __name__ == "__main__":
    main()
