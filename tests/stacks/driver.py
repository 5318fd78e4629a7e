"""Runs one of the programs, a stage at a time."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time

from ..support import free_port, isolated_environment
from . import programs

#: Keeps the libraries from the network and from the user's own files.
OFFLINE = {"HF_HUB_OFFLINE": "1", "YOLO_OFFLINE": "1", "NO_ALBUMENTATIONS_UPDATE": "1", "GLOO_SOCKET_IFNAME": "lo"}


class Running:
    def __init__(self, process, folder, ranks, environment):
        self._process, self._folder, self._ranks, self._environment = process, folder, ranks, environment
        self._stage = 0

    def stage(self):
        """Each rank's account of the next one."""
        (self._folder / f"go-{self._stage}").touch()
        accounts = [self._folder / f"done-{self._stage}-{rank}" for rank in range(self._ranks)]
        while not all(path.exists() for path in accounts):
            assert self._process.poll() is None, self.output()[-3000:]
            time.sleep(0.01)
        self._stage += 1
        return [json.loads(path.read_text()) for path in accounts]

    def counters(self):
        status = subprocess.check_output([sys.executable, "-m", "steadyfs", "status", "--json"], env=self._environment)
        (mount,) = json.loads(status)["mounts"]
        return mount

    def finish(self):
        (self._folder / f"go-{self._stage}").touch()
        assert self._process.wait(60) == 0, self.output()[-3000:]

    def output(self):
        return (self._folder / "output").read_text(errors="replace")


@contextlib.contextmanager
def running(name, root, folder, batch_size, under_run, **variables):
    folder.mkdir()
    ranks = 2 if name == "accelerate" else 1
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"] * (ranks > 1)
    launcher += [f"--master-port={free_port()}"] * (ranks > 1)
    command = [sys.executable, *launcher, programs.__file__, name, root, batch_size]
    if under_run:
        command = [sys.executable, "-m", "steadyfs", "run", "--root", root, "--", *command]
    homes = {"HF_HOME": str(folder / "hf"), "YOLO_CONFIG_DIR": str(folder), "PYTHONSAFEPATH": "1"}
    environment = isolated_environment(folder) | OFFLINE | homes | variables
    with (folder / "output").open("w") as output:
        options = {"cwd": folder, "env": environment, "stdout": output, "stderr": output, "start_new_session": True}
        process = subprocess.Popen(list(map(str, command)), **options)
    try:
        yield Running(process, folder, ranks, environment)
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
