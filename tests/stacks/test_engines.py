"""The recipes for Ray Data and Dask run through faults, and their settings reach the workers."""

import os
import re
import subprocess
import sys
import textwrap

import pytest

from ..support import make_files, report, write
from ..test_docs import example

#: A cluster of this machine alone.
ON_LOOPBACK = 'ray.init(num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1", '


@pytest.mark.parametrize("engine", ["ray", "dask"])
def test_the_recipe(engine, mount, source, tmp_path):
    def sizes():
        environment = {**os.environ, "RAY_USAGE_STATS_ENABLED": "0"}
        return subprocess.check_output([sys.executable, script], env=environment, text=True).splitlines()[-1]

    recipe = re.sub(r"(?<![\w.])/data\b", str(mount.path), example("nodes.md", f"import {engine}"))
    program = recipe.replace("ray.init(", ON_LOOPBACK) + "print(len(sizes), set(sizes))"
    script = write(tmp_path / "job.py", f"if __name__ == '__main__':\n{textwrap.indent(program, '    ')}".encode())
    for name, data in make_files(source / "names", 40, 1000).items():
        write(source / "imagenet/train/class" / name.replace(".bin", ".jpg"), data)
    mount.set(error_ppm=50_000, short_ppm=50_000)
    assert sizes() == "40 {1000}"
    assert report("verify")["entries"] == 40
    for path in (source / "imagenet/train/class").iterdir():
        path.write_bytes(bytes(1000))
    mount.reset_counters()
    assert sizes() == "40 {1000}"
    assert mount.counters()["bytes_read"] == 0  # since the workers do not check
