"""Small data sets in the forms that the stacks read."""

import importlib.util
import json
import random
import tarfile

import av
import h5py
import lmdb
import numpy
import pandas
import safetensors.numpy
import soundfile

from ..support import encoded, picture, write

SAMPLES = 256


def make_all(root):
    rows = numpy.random.default_rng(0).integers(0, 255, (SAMPLES, 12_000), dtype="uint8")
    photos = [encoded(picture(number, (64, 64)), "JPEG") for number in range(SAMPLES)]
    names = [f"class{number % 4}/{number:04d}.jpg" for number in range(SAMPLES)]
    for name, photo in zip(names, photos, strict=True):
        write(root / "photos/train" / name, photo)
    write(root / "shuffled.txt", "\n".join(random.Random(0).sample(names, SAMPLES)).encode())
    listed = [{"img_path": name, "label": number % 4} for number, name in enumerate(names)]
    write(root / "photos/train.json", json.dumps({"metainfo": {}, "data_list": listed}).encode())
    make_detection(root / "yolo", photos)
    make_shards(root / "shards", root / "photos/train", names)
    make_media(root, rows)
    make_tables(root, rows, photos)
    if importlib.util.find_spec("datasets"):  # the main environment has only the light stacks
        make_for_heavy_stacks(root, rows)


def make_detection(folder, photos):
    for part, count in (("train", len(photos)), ("val", 4)):
        for number in range(count):
            write(folder / f"images/{part}/{number:04d}.jpg", photos[number])
            write(folder / f"labels/{part}/{number:04d}.txt", f"{number % 2} 0.5 0.5 0.4 0.{3 + number % 5}\n".encode())


def make_shards(folder, photos, names):
    folder.mkdir()
    for shard in range(32):
        with tarfile.open(folder / f"{shard:02d}.tar", "w") as archive:
            for name in names[shard::32]:
                archive.add(photos / name, name)


def make_media(root, rows):
    for folder in ("sounds", "videos"):
        (root / folder).mkdir()
    for number, row in enumerate(rows):
        soundfile.write(root / f"sounds/{number:04d}.flac", row.view("int16"), 8000)
        with av.open(root / f"videos/{number:04d}.mp4", "w") as container:
            stream = container.add_stream("mpeg4", rate=10, width=48, height=32)
            for frame in range(3):
                container.mux(stream.encode(av.VideoFrame.from_image(picture(number + frame))))
            container.mux(stream.encode())


def make_tables(root, rows, photos):
    rows.tofile(root / "tokens.bin")
    safetensors.numpy.save_file({"rows": rows}, root / "rows.safetensors")
    pandas.DataFrame({"row": [row.tobytes() for row in rows]}).to_parquet(root / "rows.parquet")
    with h5py.File(root / "rows.h5", "w") as file:
        file["rows"] = rows
    with lmdb.open(str(root / "photos.lmdb")) as database, database.begin(write=True) as transaction:
        for number, photo in enumerate(photos):
            transaction.put(b"%d" % number, photo)


def make_for_heavy_stacks(root, rows):
    import datasets
    import nibabel

    datasets.Dataset.from_dict({"row": rows}).save_to_disk(root / "saved")
    (root / "volumes").mkdir()
    for number, row in enumerate(rows):
        volume = nibabel.Nifti1Image(row[:4096].reshape(16, 16, 16), numpy.eye(4))
        nibabel.save(volume, root / f"volumes/{number:04d}.nii.gz")
