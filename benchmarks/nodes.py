"""Many nodes: real torchrun with a cache for each, the cost of planning an epoch, and simulated hits."""

import json
import os
import subprocess
import sys
import time

import numpy
import torch
from torch.utils import data

import steadyfs
from tests.support import free_port, isolated_environment, make_files

from . import common

NODES, RANKS, BATCH_SIZE, EPOCHS, FILES, FILE_SIZE = 4, 2, 32, 5, 4096, 20_000
TRAIN = f"""
import json, os, sys, torch, steadyfs
from torch.utils import data

class Files(data.Dataset):
    def __init__(self):
        self.paths = [f"{{sys.argv[1]}}/{{number:04d}}.bin" for number in range({FILES})]
    def __len__(self):
        return len(self.paths)
    def __getitem__(self, index):
        return torch.frombuffer(bytearray(steadyfs.read_bytes(self.paths[index])[:65]), dtype=torch.uint8) / 255

torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
layers = torch.nn.Linear(64, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
optimizer, dataset = torch.optim.SGD(model.parameters(), 0.05), Files()
sampler = data.DistributedSampler(dataset)
if sys.argv[2] == "steadyfs":
    sampler = steadyfs.torch.DistributedSampler(dataset, batch_size={BATCH_SIZE})
shares = []
for epoch in range({EPOCHS}):
    sampler.set_epoch(epoch)
    before = steadyfs.stats()["hits"]
    for batch in steadyfs.torch.DataLoader(dataset, {BATCH_SIZE}, sampler=sampler):
        optimizer.zero_grad()
        (model(batch[:, 1:]) - batch[:, :1]).square().mean().backward()
        optimizer.step()
    hits = torch.tensor(steadyfs.stats()["hits"] - before)
    torch.distributed.all_reduce(hits)
    shares.append(hits.item() / len(dataset))
if not torch.distributed.get_rank():
    print(json.dumps([shares, torch.nn.utils.parameters_to_vector(model.parameters()).tolist()]))
torch.distributed.destroy_process_group()
"""
PLAN = """
import resource, sys, time, torch, steadyfs.torch
memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
kind, options = torch.utils.data.DistributedSampler, {}
if sys.argv[1] == "steadyfs":
    kind, options = steadyfs.torch.DistributedSampler, {"batch_size": 64}
began = time.perf_counter()
iter(kind(range(14_000_000), 512, 100, **options))
seconds, grown = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory
print(f"{seconds:.2f} s, {grown // 1000} MB")
"""


def train(work, sampler):
    """Each epoch's hits, the weights, and how many times the data the mount has served."""
    script = work / "train.py"
    script.write_text(TRAIN)
    place = ["--nnodes", NODES, "--nproc-per-node", RANKS, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    settings = {"GLOO_SOCKET_IFNAME": "lo", "STEADYFS_CACHE_MAX_SIZE": str(int(0.35 * FILES * FILE_SIZE))}
    with common.Mount(work / "source", latency_us=2000, error_ppm=20_000) as mount:
        nodes = []
        for node in range(NODES):
            command = [sys.executable, "-m", "torch.distributed.run", *place, "--node-rank", node]
            command += [script, mount.path, sampler]
            environment = isolated_environment(common.fresh(work / f"node{node}")) | settings
            nodes.append(subprocess.Popen(map(str, command), env=environment, stdout=subprocess.PIPE))
        output, *_ = (node.communicate()[0] for node in nodes)
        return *json.loads(output), mount.counters()["bytes_read"] / (FILES * FILE_SIZE)


def simulated_hits(nodes, make_sampler):
    """In the third epoch, on the first node, which has 8 ranks with batches of 64 and room for all that it reads."""
    os.environ["LOCAL_WORLD_SIZE"] = "8"
    samplers = [make_sampler(range(1_281_167), 8 * nodes, rank) for rank in range(8)]
    epochs = []
    for epoch in range(3):
        for sampler in samplers:
            sampler.set_epoch(epoch)
        epochs.append(numpy.concatenate([list(sampler) for sampler in samplers]))
    overflow = [index for sampler in samplers for index in getattr(sampler, "overflow", ())]
    del os.environ["LOCAL_WORLD_SIZE"]
    return (numpy.isin(epochs[2], numpy.concatenate(epochs[:2])) & ~numpy.isin(epochs[2], overflow)).mean()


def main():
    began = time.monotonic()
    with common.workspace() as work:
        make_files(work / "source", FILES, FILE_SIZE)
        results = {sampler: train(work, sampler) for sampler in ("torch", "steadyfs")}
    rows = [
        [name, " ".join(f"{hit:.2f}" for hit in hits), f"{served:.2f}"] for name, (hits, _, served) in results.items()
    ]
    common.print_table(["Sampler", "Hits in each epoch", "Times the data served"], rows)
    ours, theirs = (torch.tensor(results[name][1]) for name in ("steadyfs", "torch"))
    print(
        f"The weights differ by {(ours - theirs).abs().max():.1e} at most. That took {time.monotonic() - began:.0f} s."
    )
    for name in results:
        variables = {**os.environ, "LOCAL_WORLD_SIZE": "8", "OMP_NUM_THREADS": "1"}
        print(
            f"Planning with {name}:",
            subprocess.check_output([sys.executable, "-c", PLAN, name], env=variables, text=True),
        )

    def own(*arguments):
        return steadyfs.torch.DistributedSampler(*arguments, batch_size=64)

    kinds = data.DistributedSampler, own
    rows = [[nodes, *(f"{simulated_hits(nodes, kind):.3f}" for kind in kinds)] for nodes in (8, 64, 512)]
    common.print_table(["Nodes", "torch", "steadyfs"], rows)


if __name__ == "__main__":
    main()
