"""The loader under the real torchrun, Lightning and Accelerate."""

import json
import subprocess
import sys
import textwrap

import pytest

from .support import encoded, free_port, picture, write

pytest.importorskip("torch")

PRELUDE = """
import json, os, random, sys, numpy, torch, steadyfs
from torch.utils import data
from tests.datasets import Augmented

def seeded():
    torch.manual_seed(0), random.seed(0), numpy.random.seed(0)

def save(**results):
    with open(f"rank{os.environ.get('RANK', os.environ.get('LOCAL_RANK', 0))}.json", "w") as file:
        json.dump(results | steadyfs.stats(), file)

def plain(batch):
    return [batch[key].tolist() for key in ("index", "noise", "image")]

local, mounted = (Augmented(root, 64) for root in sys.argv[1:3])
"""


@pytest.fixture
def train(mount, source, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    for number in range(64):
        write(source / f"{number:04d}.png", encoded(picture(number, (4, 3))))
    mount.set(error_ppm=50_000)

    def run(body, ranks=0):
        script = write(tmp_path / "work" / "train.py", (PRELUDE + textwrap.dedent(body)).encode())
        address = ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
        launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *address] if ranks else []
        done = subprocess.run([sys.executable, *launcher, script, source, mount.path], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]
        return [json.loads(file.read_text()) for file in sorted(script.parent.glob("rank*.json"))]

    return run


def test_two_ranks_under_torchrun(train):
    body = """
        torch.distributed.init_process_group("gloo")

        def run(kind, dataset):
            seeded()
            sampler = data.DistributedSampler(dataset)
            loader = kind(dataset, 2, sampler=sampler, num_workers=2)
            return [plain(batch) for epoch in range(3) for batch in sampler.set_epoch(epoch) or loader]

        save(theirs=run(data.DataLoader, local), ours=run(steadyfs.torch.DataLoader, mounted))
        torch.distributed.destroy_process_group()
    """
    first, second = train(body, ranks=2)
    assert first["ours"] != second["ours"]
    for rank in (first, second):
        assert rank["ours"] == rank["theirs"]
        assert rank["read_ahead"] > 0.8 * 96


def test_lightning_rebuilds_the_loader_and_it_still_reads_ahead(train):
    pytest.importorskip("lightning")
    body = """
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
        save(seen=model.seen)
    """
    ranks = train(body, ranks=2)
    assert sorted(index for rank in ranks for index in rank["seen"]) == sorted([*range(64)] * 2)
    assert all(rank["read_ahead"] > 0.8 * 64 for rank in ranks)


@pytest.mark.parametrize("ranks", [0, 2])
def test_accelerate_gives_the_right_batches_and_install_keeps_read_ahead(train, ranks):
    pytest.importorskip("accelerate")
    body = """
        from accelerate import Accelerator

        accelerator = Accelerator(cpu=True)

        def run(kind, dataset):
            seeded()
            loader = accelerator.prepare(kind(dataset, 8, shuffle=True, num_workers=1))
            return [plain(batch) for _ in range(2) for batch in loader]

        theirs, ours = run(data.DataLoader, local), run(steadyfs.torch.DataLoader, mounted)
        steadyfs.install(sys.argv[2])
        save(theirs=theirs, ours=ours, installed=run(data.DataLoader, mounted))
    """
    for rank in train(body, ranks):
        assert rank["theirs"] == rank["ours"] == rank["installed"]
        assert rank["read_ahead"] > 0.8 * 128 / (ranks or 1)
