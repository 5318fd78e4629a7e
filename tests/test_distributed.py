"""The sampler that deals torch's global batches to the nodes that own the samples."""

import os
import random
from collections import Counter

import pytest

import steadyfs

from .support import KB, make_files, new_job, report, write

torch, numpy = pytest.importorskip("torch"), pytest.importorskip("numpy")
from torch.utils import data

from steadyfs._base.owners import owners_of
from steadyfs.torch import DistributedSampler


@pytest.fixture
def sampler_on(monkeypatch):
    """Makes a rank's sampler under Slurm or, if the nodes are equal and it is asked to, torchrun."""

    def make(ranks, rank, dataset, torchrun=False, **options):
        node = [node for node, count in enumerate(ranks) for _ in range(count)][rank]
        variables = {"WORLD_SIZE": sum(ranks), "RANK": rank, "LOCAL_WORLD_SIZE": ranks[0]}
        if not (torchrun and len(set(ranks)) == 1):
            monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
            stated = ",".join(map(str, ranks)) if len(set(ranks)) > 1 else f"{ranks[0]}(x{len(ranks)})"
            variables = {"SLURM_NTASKS": sum(ranks), "SLURM_PROCID": rank, "SLURM_NODEID": node}
            variables["SLURM_TASKS_PER_NODE"] = stated
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        return DistributedSampler(dataset, sum(ranks), rank, **options)

    return make


def batches(sampler, batch_size, epoch):
    sampler.set_epoch(epoch)
    return list(data.BatchSampler(sampler, batch_size, drop_last=False))


@pytest.mark.parametrize("seed", range(150))
def test_each_step_has_torchs_samples(sampler_on, seed):
    rng = random.Random(seed)
    nodes = rng.choice([1, 2, 3, 5])
    ranks = [rng.randint(1, 3)] * nodes if rng.random() < 0.5 else [rng.randint(1, 3) for _ in range(nodes)]
    dataset = range(rng.choice([1, rng.randint(1, 20), rng.randint(20, 500), 70_000 if seed % 30 == 0 else 64]))
    size, epoch, world = rng.choice([1, 2, 7, 32]), rng.randrange(5), sum(ranks)
    options = {"shuffle": rng.random() < 0.7, "drop_last": rng.random() < 0.5, "seed": rng.randrange(9)}
    theirs = [batches(data.DistributedSampler(dataset, world, rank, **options), size, epoch) for rank in range(world)]
    ours = [
        batches(sampler_on(ranks, rank, dataset, seed % 2, batch_size=size, **options), size, epoch)
        for rank in range(world)
    ]
    assert nodes > 1 or ours == theirs
    for our_step, their_step in zip(zip(*ours, strict=True), zip(*theirs, strict=True), strict=True):
        assert list(map(len, our_step)) == list(map(len, their_step))
        assert sum(map(Counter, our_step), Counter()) == sum(map(Counter, their_step), Counter())


@pytest.mark.parametrize("ranks", [[2, 2, 2, 2], [4, 1, 3]])
def test_most_samples_go_to_their_owner_whatever_the_seed(sampler_on, ranks):
    owned = []
    for rank in range(sum(ranks)):
        sampler = sampler_on(ranks, rank, range(8000), batch_size=32, seed=rank % 2)
        own, drawn = set(sampler.own_indices()), list(sampler)
        assert len(own.intersection(drawn)) > 0.88 * len(drawn) and sampler.overflow == set(drawn) - own
        owned.append(frozenset(own))
    assert sorted(index for own in set(owned) for index in own) == list(range(8000))


def test_owners_are_even_and_move_only_to_a_node_that_joins():
    indices = numpy.arange(60_000)
    before = owners_of(indices, 1)
    for count in range(2, 35):
        after = owners_of(indices, count)
        assert set(after[after != before]) == {count - 1}
        assert numpy.bincount(after) == pytest.approx([len(indices) / count] * count, rel=0.1)
        before = after


@pytest.mark.parametrize("kind", [data.DataLoader, steadyfs.torch.DataLoader])
def test_another_batch_size_is_refused(sampler_on, kind):
    sampler = sampler_on([1, 1], 0, range(64), batch_size=8)
    assert len(list(kind(range(64), 8, sampler=sampler))) == 4
    with pytest.raises(ValueError, match="batch_size is 4, but its sampler was given 8"):
        list(kind(range(64), 4, sampler=sampler))


def test_accelerate_may_not_split_it_again(sampler_on):
    loader = data.DataLoader(range(64), 8, sampler=sampler_on([1, 1], 0, range(64), batch_size=8))
    prepare = pytest.importorskip("accelerate.data_loader").prepare_data_loader
    with pytest.raises(ValueError, match="out of accelerator"):
        list(prepare(loader, num_processes=2, process_index=0))


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ("LOCAL_WORLD_SIZE=3", "not every node"),
        ("LOCAL_WORLD_SIZE=2 GROUP_WORLD_SIZE=3", "not every node"),
        ("LOCAL_WORLD_SIZE=2 LOCAL_RANK=0", "not consecutive"),
        ("LOCAL_WORLD_SIZE=4 WORLD_SIZE=8", "not the launcher's"),
        ("SLURM_NTASKS=4 SLURM_PROCID=1 SLURM_NODEID=1 SLURM_TASKS_PER_NODE=2(x2)", "distribution=block"),
        ("SLURM_NTASKS=4 SLURM_PROCID=1 SLURM_TASKS_PER_NODE=2,1", "do not add up"),
        ("MASTER_ADDR=node1", "does not say"),
    ],
)
def test_ranks_that_cannot_be_placed(monkeypatch, variables, cause):
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))
    with pytest.raises(ValueError, match=cause):
        list(DistributedSampler(range(64), 4, 1, batch_size=2))


@pytest.mark.filterwarnings("ignore")
def test_lightnings_own_launcher(monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "node1")
    trainer = pytest.importorskip("lightning").Trainer(accelerator="cpu", devices=2, num_nodes=2, strategy="ddp")
    sampler = DistributedSampler(range(4000), trainer.world_size, 0, batch_size=32)
    assert len(sampler.own_indices()) == pytest.approx(2000, rel=0.1)


class Files:
    def __init__(self, folder):
        self.paths = [folder / name for name in sorted(os.listdir(folder))]

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return len(steadyfs.read_bytes(self.paths[index]))


def test_the_overflow_takes_no_room(sampler_on, mount, source):
    make_files(source, 400, KB)
    dataset = Files(mount.path)
    sampler = sampler_on([1, 1], 0, dataset, batch_size=4)
    list(steadyfs.torch.DataLoader(dataset, 4, sampler=sampler))
    assert len(sampler.overflow) > 20
    assert report("verify")["entries"] - (200 - len(sampler.overflow)) in (0, 1)


def test_a_node_prewarms_its_share(sampler_on, mount, source, tmp_path, monkeypatch):
    listed = write(tmp_path / "train.txt", "\n".join(make_files(source, 90, KB)).encode())
    dataset = Files(mount.path)
    own = sampler_on([2, 2, 2], 3, dataset, batch_size=4).own_indices()
    monkeypatch.setenv("SLURM_NNODES", "3")
    assert report("prewarm", "--from-file", listed, "--root", mount.path, "--share", "slurm")["fetched"] == len(own)
    new_job()
    assert steadyfs.prewarm(files=[dataset.paths[index] for index in own]).already_cached == len(own)
    assert report("prewarm", "--from-file", listed, "--root", mount.path, "--share", "1/3")["fetched"] == 0
