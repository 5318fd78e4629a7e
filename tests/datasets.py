"""Data sets in the shapes that people write them. They are importable, for workers started by spawn."""

import os
import random
from pathlib import Path

import numpy
import torch
from torch.utils import data

import steadyfs


def pixels(path):
    return torch.from_numpy(numpy.array(steadyfs.open_image(path).convert("RGB")))


class Augmented(data.Dataset):
    """Uses each of the global random generators, so that any extra or reordered call shows in the batches."""

    def __init__(self, root, count):
        self.paths = [os.path.join(root, f"{number:04d}.png") for number in range(count)]

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        if isinstance(index, list):
            return data.default_collate([self[one] for one in index])
        noise = torch.tensor([torch.rand(1).item(), random.random(), numpy.random.rand()])
        return {"image": pixels(self.paths[index]), "noise": noise, "index": index}


class Noisy(data.Dataset):
    """Likewise, but it gives plain values, and counts its samples as a state to be saved."""

    def __init__(self, paths):
        self.paths = paths
        self.served = 0

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        self.served += 1
        return steadyfs.read_bytes(self.paths[index]), torch.rand(1).item() + random.random() + numpy.random.rand()

    def state_dict(self):
        return {"served": self.served}

    def load_state_dict(self, state):
        self.served = state["served"]


class InBatches(Augmented):
    def __getitems__(self, indices):
        return [{**self[index], "batch": len(indices)} for index in indices]


class Streamed(data.IterableDataset):
    def __init__(self, root, count):
        self.paths = Augmented(root, count).paths

    def __iter__(self):
        worker = data.get_worker_info()
        mine = self.paths[worker.id :: worker.num_workers] if worker else self.paths
        steadyfs.prefetch(mine)
        return map(pixels, mine)


class Grouped(data.Sampler):
    """Draws from the global generator as it goes, so drawing from it early would change the run."""

    def __init__(self, count):
        self.count = count

    def __iter__(self):
        left = list(range(self.count))
        while left:
            yield [left.pop(torch.randint(len(left), ()).item()) for _ in range(min(3, len(left)))]


class Shaped(data.Dataset):
    """Whatever attributes it is given, and a function of itself and the index that names a sample's files."""

    def __init__(self, count, files, **attributes):
        vars(self).update(attributes, count=count, files=files)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        files = self.files(self, index)
        return b"".join(map(steadyfs.read_bytes, [files] if isinstance(files, str | Path) else files))


def mark_worker(worker):
    dataset = data.get_worker_info().dataset
    assert type(dataset) is Augmented
    dataset.paths = dataset.paths[:1] * len(dataset)
