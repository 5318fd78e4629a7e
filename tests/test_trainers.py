"""The loader under the real torchrun, Lightning and Accelerate."""

import json
import subprocess
import sys

import pytest

from .rigs import fuse_mount
from .support import encoded, free_port, isolated_environment, picture, write

pytest.importorskip("torch")
pytestmark = pytest.mark.xdist_group("trainers")

# Starting torch takes seconds, so one launch runs each of the functions that it is given.
SCRIPT = """
import json, os, random, sys, numpy, torch, steadyfs
from torch.utils import data
from tests.datasets import Augmented

torch.multiprocessing.set_start_method("fork")
local, mounted = (Augmented(root, 64) for root in sys.argv[1:3])

def seeded():
    torch.manual_seed(0), random.seed(0), numpy.random.seed(0)

def plain(batch):
    return [batch[key].tolist() for key in ("index", "noise", "image")]

def by_hand():
    torch.distributed.init_process_group("gloo")

    def run(kind, dataset):
        seeded()
        sampler = data.DistributedSampler(dataset)
        loader = kind(dataset, 2, sampler=sampler, num_workers=2)
        return [plain(batch) for epoch in range(3) for batch in sampler.set_epoch(epoch) or loader]

    return dict(theirs=run(data.DataLoader, local), ours=run(steadyfs.torch.DataLoader, mounted))

def with_lightning():
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

        def training_step(self, batch):
            self.seen += batch["index"].tolist()
            assert self.trainer.train_dataloader.skip_corrupt == 1
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    model = Model()
    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, **quiet)
    trainer.fit(model, steadyfs.torch.DataLoader(mounted, 1, shuffle=True, num_workers=1, skip_corrupt=1))
    return dict(seen=model.seen)

def with_accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)

    def run(kind, dataset):
        seeded()
        loader = accelerator.prepare(kind(dataset, 2, shuffle=True, num_workers=1))
        return [plain(batch) for _ in range(2) for batch in loader]

    theirs, ours = run(data.DataLoader, local), run(steadyfs.torch.DataLoader, mounted)
    steadyfs.install(sys.argv[2])
    return dict(theirs=theirs, ours=ours, installed=run(data.DataLoader, mounted), ranks=accelerator.num_processes)

results = {}
for name in sys.argv[3:]:
    before = steadyfs.stats()["read_ahead"]
    results[name] = globals()[name]() | {"read_ahead": steadyfs.stats()["read_ahead"] - before}
with open(f"rank{os.environ.get('RANK', 0)}.json", "w") as file:
    json.dump(results, file)
"""


def train(folder, functions, ranks=0):
    """Each rank's results, by function."""
    pytest.importorskip("lightning"), pytest.importorskip("accelerate")
    if reason := fuse_mount.unavailable():
        pytest.skip(reason)
    for number in range(64):
        write(folder / f"source/{number:04d}.png", encoded(picture(number, (4, 3))))
    script = write(folder / "train.py", SCRIPT.encode())
    address = ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *address] if ranks else []
    environment = isolated_environment(folder) | {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}
    with fuse_mount.FaultyMount(folder / "source", error_ppm=50_000) as mount:
        command = [sys.executable, *launcher, script, mount.source, mount.path, *functions]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(ranks or 1)]


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    return train(tmp_path_factory.mktemp("ranks"), ["by_hand", "with_lightning", "with_accelerate"], ranks=2)


def test_two_ranks_under_torchrun(two_ranks):
    first, second = (rank["by_hand"] for rank in two_ranks)
    assert first["ours"] != second["ours"]
    for rank in (first, second):
        assert rank["ours"] == rank["theirs"]
        assert rank["read_ahead"] > 0.8 * 96


def test_lightning_rebuilds_the_loader_and_it_still_reads_ahead(two_ranks):
    ranks = [rank["with_lightning"] for rank in two_ranks]
    assert sorted(index for rank in ranks for index in rank["seen"]) == sorted([*range(64)] * 2)
    assert all(rank["read_ahead"] > 0.8 * 64 for rank in ranks)


@pytest.mark.parametrize("count", [1, 2])
def test_accelerate_gives_the_right_batches_and_install_keeps_read_ahead(two_ranks, tmp_path, count):
    ranks = two_ranks if count == 2 else train(tmp_path, ["with_accelerate"])
    for rank in (rank["with_accelerate"] for rank in ranks):
        assert rank["ranks"] == count
        assert rank["theirs"] == rank["ours"] == rank["installed"]
        assert rank["read_ahead"] > 0.8 * 128 / count
