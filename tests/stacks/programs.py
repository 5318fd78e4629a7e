"""Training programs as people write them. None knows of steadyfs.

    python programs.py NAME ROOT BATCH_SIZE

Before each stage, the program waits for the file `go-STAGE`. After it, it writes `done-STAGE-RANK`, with a digest of
the batches and the time. Stage 0 is the start-up after the imports, and the others are epochs.
"""

import functools
import glob
import hashlib
import io
import json
import os
import random
import sys
import time
from pathlib import Path

import numpy
import torch
from PIL import Image
from torch.utils import data

EPOCHS = 3
PROGRAMS = {}


class Stages:
    def __init__(self):
        self.stage = -1
        self.digest, self.batches, self.began = hashlib.sha256(), 0, 0

    def next(self):
        if self.stage >= 0:
            done = {"digest": self.digest.hexdigest(), "batches": self.batches, "seconds": time.time() - self.began}
            draft = Path(f"draft-{os.getpid()}")
            draft.write_text(json.dumps(done))
            draft.rename(f"done-{self.stage}-{os.environ.get('RANK', 0)}")
        self.stage += 1
        while not os.path.exists(f"go-{self.stage}"):
            time.sleep(0.01)
        self.digest, self.batches, self.began = hashlib.sha256(), 0, time.time()

    def add(self, batch):
        self.digest.update(numpy.ascontiguousarray(batch).tobytes())
        self.batches += 1

    def train(self, batches, pick=lambda batch: batch):
        """`batches` is a loader, or a function that gives an epoch's."""
        self.next()
        for _ in range(EPOCHS):
            for batch in batches() if callable(batches) else batches:
                self.add(pick(batch))
            self.next()


def program(function):
    PROGRAMS[function.__name__] = function
    return function


class Samples(data.Dataset):
    def __init__(self, items, read):
        self.items, self.read = items, read

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.read(self.items[index])


def loader(dataset, kind=data.DataLoader, **options):
    """Forked workers take closures, and need not import anything."""
    defaults = {"batch_size": BATCH_SIZE, "shuffle": True, "num_workers": 2, "multiprocessing_context": "fork"}
    return kind(dataset, **defaults | options)


def first(batch):
    return batch[0]


def pixels(file):
    return numpy.array(Image.open(file).convert("RGB"))


def photos(root):
    return sorted(glob.glob(f"{root}/photos/train/*/*.jpg"))


def listed(root):
    return [f"{root}/photos/train/{name}" for name in Path(root, "shuffled.txt").read_text().split()]


def image_folder(root):
    from torchvision import datasets, transforms

    crop = transforms.Compose([transforms.RandomResizedCrop(32), transforms.ToTensor()])
    return datasets.ImageFolder(f"{root}/photos/train", crop)


@program
def torchvision_pillow(root, stages):
    import torchvision  # noqa: F401

    stages.next()
    stages.train(loader(image_folder(root), multiprocessing_context=None), first)


@program
def torchvision_decode_image(root, stages):
    from torchvision import datasets, io

    stages.next()
    stages.train(loader(datasets.ImageFolder(f"{root}/photos/train", loader=io.decode_image)), first)


@program
def opencv_albumentations(root, stages):
    import albumentations
    import cv2

    stages.next()
    augment = albumentations.Compose([albumentations.RandomCrop(32, 32), albumentations.HorizontalFlip()], seed=0)
    stages.train(loader(Samples(photos(root), lambda path: augment(image=cv2.imread(path))["image"])))


@program
def ultralytics(root, stages):
    from ultralytics import YOLO
    from ultralytics.models.yolo.detect import DetectionTrainer

    class Trainer(DetectionTrainer):
        def preprocess_batch(self, batch):
            stages.add(batch["img"])
            return super().preprocess_batch(batch)

        def get_dataloader(self, path, batch_size, rank=0, mode="train"):
            if mode == "train":
                stages.next()
            made = super().get_dataloader(path, batch_size, rank, mode)
            if mode == "train":
                stages.next()
            return made

        def validate(self):
            return {}, 0.0

        def final_eval(self):
            pass

    Path("set.yaml").write_text(f"path: {root}/yolo\ntrain: images/train\nval: images/val\nnames: [a, b]\n")
    Path("tiny.yaml").write_text(
        "nc: 2\nbackbone: [[-1, 1, Conv, [8, 3, 2]], [-1, 1, Conv, [8, 3, 2]], [-1, 1, Conv, [16, 3, 2]]]\n"
        "head: [[[2], 1, Detect, [nc]]]\n"
    )
    model = YOLO("tiny.yaml")
    model.add_callback("on_train_epoch_end", lambda trainer: stages.next())
    options = {"imgsz": 64, "plots": False, "amp": False, "pretrained": False, "project": os.path.abspath("runs")}
    model.train(trainer=Trainer, data="set.yaml", epochs=EPOCHS, batch=BATCH_SIZE, device="cpu", **options)


@program
def timm(root, stages):
    import timm.data

    torch.multiprocessing.set_start_method("fork")
    stages.next()
    dataset = timm.data.create_dataset("", root=f"{root}/photos", split="train")
    options = {"is_training": True, "num_workers": 2, "use_prefetcher": False}
    stages.train(timm.data.create_loader(dataset, (3, 32, 32), BATCH_SIZE, **options), first)


@program
def lightning(root, stages):
    import lightning
    import torchvision  # noqa: F401

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def training_step(self, batch):
            stages.add(batch[0])
            return batch[0].mean() * self.weight

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

        def on_train_start(self):
            stages.next()

        def on_train_epoch_end(self):
            stages.next()

    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=EPOCHS, **options)
    stages.next()
    trainer.fit(Model(), loader(image_folder(root)))


@program
def accelerate(root, stages):
    import torchvision  # noqa: F401
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    assert accelerator.num_processes == 2
    stages.next()
    stages.train(accelerator.prepare(loader(image_folder(root), num_workers=1)), first)


@program
def imagefolder_trainer(root, stages):
    import datasets
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Model(torch.nn.Linear):
        def forward(self, pixel_values):
            stages.add(pixel_values)
            return {"loss": super().forward(pixel_values.float()).mean()}

    class Epochs(TrainerCallback):
        def on_epoch_end(self, *_, **__):
            stages.next()

    torch.multiprocessing.set_start_method("fork")
    stages.next()
    dataset = datasets.load_dataset("imagefolder", data_dir=f"{root}/photos", cache_dir="hf")["train"]
    dataset = dataset.shuffle(0).with_transform(lambda rows: {"pixel_values": list(map(numpy.array, rows["image"]))})
    stages.next()
    options = {"remove_unused_columns": False, "dataloader_num_workers": 2, "save_strategy": "no", "use_cpu": True}
    arguments = TrainingArguments("out", num_train_epochs=EPOCHS, per_device_train_batch_size=BATCH_SIZE, **options)
    Trainer(Model(3, 1), arguments, train_dataset=dataset, callbacks=[Epochs()]).train()


@program
def load_from_disk(root, stages):
    import datasets

    stages.next()
    stages.train(loader(datasets.load_from_disk(f"{root}/saved").with_format("torch")), lambda batch: batch["row"])


@program
def mmengine(root, stages):
    from mmengine import dataset, fileio

    stages.next()
    pipeline = [lambda row: {"image": pixels(io.BytesIO(fileio.get(row["img_path"])))}]
    rows = dataset.BaseDataset("train.json", None, f"{root}/photos", {"img_path": "train"}, pipeline=pipeline)
    sampler = dataset.DefaultSampler(rows, seed=0)
    stages.train(loader(rows, shuffle=False, sampler=sampler), lambda batch: batch["image"])


@program
def monai(root, stages):
    vars(torch.jit).setdefault("interface", lambda kind: kind)  # MONAI 1.6 needs it to import, and torch 2.16 has none
    import monai

    stages.next()
    rows = [{"image": path} for path in sorted(glob.glob(f"{root}/volumes/*.nii.gz"))]
    dataset = monai.data.Dataset(rows, monai.transforms.LoadImaged("image"))
    stages.train(loader(dataset, monai.data.DataLoader), lambda batch: batch["image"])


@program
def stateful_loader(root, stages):
    from torchdata.stateful_dataloader import StatefulDataLoader

    stages.next()
    stages.train(loader(Samples(photos(root), pixels), StatefulDataLoader))


@program
def generator_sampler(root, stages):
    class Shuffling:
        def __iter__(self):
            yield from random.sample(range(len(dataset)), len(dataset))

    stages.next()
    dataset = Samples(photos(root), pixels)
    stages.train(loader(dataset, shuffle=False, sampler=Shuffling()))


@program
def iterable_dataset(root, stages):
    class Stream(data.IterableDataset):
        def __init__(self, paths):
            self.paths = paths

        def __iter__(self):
            worker = data.get_worker_info()
            return map(pixels, self.paths[worker.id :: worker.num_workers])

    stages.next()
    stages.train(loader(Stream(listed(root)), shuffle=False))


@program
def plain_loop(root, stages):
    def epoch():
        for path in paths:
            yield pixels(path)

    stages.next()
    paths = listed(root)
    stages.train(epoch)


@program
def webdataset(root, stages):
    import webdataset

    stages.next()
    dataset = webdataset.WebDataset(f"{root}/shards/{{00..31}}.tar", shardshuffle=False).decode("rgb8").to_tuple("jpg")
    stages.train(loader(dataset, shuffle=False), first)


def sounds(root, stages, read):
    stages.next()
    stages.train(loader(Samples(sorted(glob.glob(f"{root}/sounds/*")), read)))


def videos(root, stages, read):
    stages.next()
    stages.train(loader(Samples(sorted(glob.glob(f"{root}/videos/*")), read)))


@program
def soundfile(root, stages):
    import soundfile

    sounds(root, stages, lambda path: soundfile.read(path)[0])


@program
def librosa(root, stages):
    from librosa import load

    sounds(root, stages, lambda path: load(path, sr=None)[0])


@program
def torchaudio(root, stages):
    import torchaudio
    import torchcodec  # noqa: F401

    sounds(root, stages, lambda path: torchaudio.load(path)[0])


@program
def pyav(root, stages):
    import av

    def read(path):
        with av.open(path) as container:
            return numpy.stack([frame.to_ndarray() for frame in container.decode(video=0)])

    videos(root, stages, read)


@program
def torchcodec(root, stages):
    from torchcodec.decoders import VideoDecoder

    videos(root, stages, lambda path: VideoDecoder(path)[:])


@program
def decord(root, stages):
    import decord

    videos(root, stages, lambda path: decord.VideoReader(path, num_threads=1)[1].asnumpy())


def rows(stages, open_file, read):
    """Each worker opens the file when it first needs it."""
    stages.next()
    opened = functools.cache(open_file)
    stages.train(loader(Samples(range(256), lambda index: read(opened(), index))))


@program
def h5py(root, stages):
    import h5py

    rows(stages, lambda: h5py.File(f"{root}/rows.h5"), lambda file, index: file["rows"][index])


@program
def lmdb(root, stages):
    import lmdb

    def read(database, index):
        with database.begin() as transaction:
            return pixels(io.BytesIO(transaction.get(b"%d" % index)))

    rows(stages, lambda: lmdb.open(f"{root}/photos.lmdb", readonly=True, lock=False), read)


@program
def parquet(root, stages):
    from pyarrow.parquet import read_table

    def read(table, index):
        return numpy.frombuffer(table["row"][index].as_py(), "uint8").copy()

    rows(stages, lambda: read_table(f"{root}/rows.parquet"), read)


@program
def safetensors(root, stages):
    from safetensors import safe_open

    rows(stages, lambda: safe_open(f"{root}/rows.safetensors", "pt"), lambda file, index: file.get_slice("rows")[index])


@program
def memmap(root, stages):
    def read(index):
        return numpy.array(numpy.memmap(f"{root}/tokens.bin", "uint8", "r")[index * 12_000 :][:1024])

    stages.next()
    stages.train(loader(Samples(range(256), read)))


if __name__ == "__main__":
    BATCH_SIZE = int(sys.argv[3])
    random.seed(0), numpy.random.seed(0), torch.manual_seed(0)
    PROGRAMS[sys.argv[1]](sys.argv[2], Stages())
