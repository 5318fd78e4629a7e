"""Kept pixels are what the decoder gives, and give way to files."""

import functools
import io
import itertools
import os
import random
import struct
import sys
import zlib

import pytest
from PIL import Image, ImageFile

import steadyfs
from steadyfs import _pixels

from .support import KB, command, disk_use, encoded, files_in, flush, new_job, picture, report, write

MODES = {
    "JPEG": ["L", "RGB", "CMYK"],
    "PNG": ["1", "L", "LA", "P", "RGB", "RGBA", "I;16"],
    "WEBP": ["RGB", "RGBA"],
    "TIFF": ["RGB", "F"],
    "GIF": ["P"],
    "BMP": ["RGB"],
}


@pytest.fixture(autouse=True)
def keeping(monkeypatch):
    monkeypatch.setenv("STEADYFS_KEEP_PIXELS", "true")


def with_text_at_the_end(png):
    chunk = b"tEXtlate\0words"
    return png[:-12] + struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) + png[-12:]


def random_files(folder, seed):
    rng = random.Random(seed)
    exif = Image.Exif()
    exif[0x0112] = rng.randint(1, 8)
    for kind, mode in ((kind, mode) for kind, modes in MODES.items() for mode in modes):
        size = rng.choice([(1, 1), (rng.randint(2, 40), rng.randint(2, 40)), (rng.randint(100, 400), 97)])
        options = {"exif": exif, "dpi": (72, 96), "progressive": True, "icc_profile": b"profile"}
        options |= {"transparency": 3} if mode == "P" else {}
        options = {name: value for name, value in options.items() if rng.random() < 0.5}
        data = encoded(picture(rng.random(), size, "L" if mode == "I;16" else mode).convert(mode), kind, **options)
        data = with_text_at_the_end(data) if kind == "PNG" and rng.random() < 0.5 else data
        yield write(folder / f"{seed}-{mode}.{kind}".replace(";", ""), data)


def described(image):
    image.load()
    parts = image.mode, image.size, image.format, image.info, dict(image.getexif()), image.getpalette(None)
    return (*parts, image.tobytes(), getattr(image, "text", None), image.convert("RGBA").tobytes())


def pixel_hits():
    return steadyfs.stats()["pixel_hits"]


@pytest.mark.parametrize("seed", range(6))
def test_pillows_kept_images_are_the_decoded_ones(cached, seed):
    paths = list(random_files(cached, seed))
    expected = [described(Image.open(path)) for path in paths]
    assert [described(steadyfs.open_image(path)) for path in paths] == expected and not pixel_hits()
    steadyfs.open_image(paths[1]).paste(7, (0, 0, 1, 1))
    steadyfs.install(cached)
    assert [described(Image.open(path)) for path in paths] == expected
    for path, description in zip(paths, expected, strict=True):
        with open(path, "rb") as file:
            assert described(Image.open(file)) == description
    assert pixel_hits() == 1 + 2 * 10


@pytest.mark.torch
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(3))
def test_so_are_those_of_opencv_and_torchvision(cached, seed):
    cv2, numpy, tvio = map(pytest.importorskip, ["cv2", "numpy", "torchvision.io"])

    hits = [0] * 6

    def outcomes(path):
        reads = [
            lambda: cv2.imread(path),
            lambda: cv2.imread(path, cv2.IMREAD_UNCHANGED),
            lambda: cv2.imdecode(numpy.fromfile(path, "uint8"), flags=cv2.IMREAD_GRAYSCALE),
            lambda: tvio.decode_image(path, apply_exif_orientation=True).numpy(),
            lambda: tvio.read_image(path, tvio.ImageReadMode.RGB).numpy(),
            lambda: tvio.decode_png(tvio.read_file(path)).numpy(),
        ]
        for way, read in enumerate(reads):
            try:
                before = pixel_hits()
                array = read()
                hits[way] += pixel_hits() - before
                yield array.dtype, array.shape, array.strides, array.tobytes()
                array[:] = 0
            except (RuntimeError, AttributeError) as error:
                yield str(error)

    paths = list(map(str, random_files(cached, seed)))
    expected = [list(outcomes(path)) for path in paths]
    steadyfs.install(cached)
    for _ in range(3):
        assert [list(outcomes(path)) for path in paths] == expected
    assert min(hits) >= 2 * 5, hits
    before = pixel_hits()
    for _ in range(2):  # such as a file that the program has decrypted
        assert cv2.imdecode(numpy.frombuffer(encoded(picture(seed)), "uint8"), 1) is not None
    assert pixel_hits() == before


@pytest.mark.parametrize("size", [None, 20])
def test_a_changed_file_or_another_decoder_gets_no_old_pixels(cached, monkeypatch, size):
    load = functools.partial(steadyfs.load_image, size=size)
    path = write(cached / "a.png", encoded(picture(0)))
    assert load(path) == load(path) and pixel_hits() == 1
    write(path, new := encoded(picture(1)))
    assert load(path).tobytes() == load(io.BytesIO(new)).tobytes()
    monkeypatch.setattr(_pixels, "decoder_versions", lambda: "99.0")
    load(path)
    assert pixel_hits() == 1


def test_drafts_later_frames_and_truncated_images_are_decoded(cached, monkeypatch):
    def observe(opener):
        drafted, frames = opener(photo), opener(animation)
        drafted.draft("L", (50, 50)), frames.seek(1)
        return [described(image) for image in (drafted, frames, opener(cut))]

    photo = write(cached / "a.jpg", encoded(picture(0, (200, 200)), "JPEG"))
    cut = write(cached / "cut.jpg", photo.read_bytes()[:9000])
    animation = write(cached / "a.png", encoded(picture(0), save_all=True, append_images=[picture(1)]))
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    steadyfs.load_image(photo), steadyfs.load_image(animation), steadyfs.load_image(cut, size=20)
    assert observe(steadyfs.open_image) == observe(steadyfs.open_image) == observe(Image.open) and not pixel_hits()
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", False)
    for size in (None, 20):
        with pytest.raises(steadyfs.CorruptImageError):
            steadyfs.load_image(cut, size=size)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("mode", ["RGB", None])
def test_a_scaled_image_is_the_same_kept_or_not(cached, seed, mode):
    for path, size in itertools.product(list(random_files(cached, seed)), [1, 24, 1000]):
        expected = steadyfs.load_image(io.BytesIO(path.read_bytes()), mode, size)
        assert min(expected.size) == min(size, *Image.open(path).size)
        before = pixel_hits()
        for _ in range(2):
            assert described(steadyfs.load_image(path, mode, size)) == described(expected)
        assert pixel_hits() == before + 1


@pytest.mark.parametrize("size", [0, -1, 2.5, "256", (256, 256), True])
def test_a_wrong_size(cached, size):
    with pytest.raises(ValueError, match="shorter side"):
        steadyfs.load_image(cached / "a.jpg", size=size)


def make_photos(folder, count, size=(160, 120), quality=30):
    return [write(folder / f"{n}.jpg", encoded(picture(n, size), "JPEG", quality=quality)).name for n in range(count)]


def test_only_the_small_image_is_kept_and_a_hit_reads_nothing_else(mount, source, cache):
    (name,) = make_photos(source, 1, (1600, 1200), 90)
    small = steadyfs.load_image(mount.path / name, size=60)
    assert small.size == (80, 60) and disk_use(cache) < 5000 * KB
    new_job()
    mount.reset_counters()
    assert steadyfs.load_image(mount.path / name, size=60) == small
    assert not mount.counters()["bytes_read"] and steadyfs.stats()["bytes_from_cache"] < 20 * KB
    assert report("verify")["bytes"] < 20 * KB


@pytest.mark.torch
def test_the_loader_reads_scaled_images_ahead(mount, source):
    class Scaled:
        def __init__(self):
            self.paths = [mount.path / name for name in make_photos(source, 100, quality=95)]

        def __len__(self):
            return len(self.paths)

        def __getitem__(self, index):
            return steadyfs.load_image(self.paths[index], size=16).size

    pytest.importorskip("torch")
    loader = steadyfs.torch.DataLoader(Scaled(), 4, shuffle=True)
    list(loader), list(loader)
    assert steadyfs.stats().items() >= {"misses": 100, "pixel_hits": 100}.items()
    assert steadyfs.stats()["read_ahead"] > 190


def test_with_room_for_only_some_the_rest_come_from_cached_files(cached, cache):
    names = make_photos(cached, 200)
    steadyfs.configure(cache_max_size="4MB")
    for _ in range(2):
        for name in names:
            steadyfs.load_image(cached / name), flush()
    assert steadyfs.stats()["misses"] == 200 and 20 < pixel_hits() < 60
    assert sum(file.stat().st_size for file in files_in(cache)) <= 4000 * KB


@pytest.mark.parametrize("size", [None, 32])
def test_prewarm_status_and_clear(mount, source, size):
    names = make_photos(source, 40)
    write(source / "labels.txt", b"text")
    options = ["--keep-pixels", *["--size", size] * bool(size)]
    assert report("prewarm", mount.path, *options)["fetched"] == 41
    assert report("prewarm", mount.path, *options)["already_cached"] == 41
    assert report("status")["cache"]["pixels_size"] == pytest.approx(40 * 3 * (32 * 43 if size else 160 * 120), 0.1)
    for name in names:
        steadyfs.load_image(mount.path / name, size=size)
    assert pixel_hits() == 40
    command("clear", mount.path)
    assert report("status")["cache"]["pixels_size"] == 0


def test_run_and_doctor(mount, source, monkeypatch):
    monkeypatch.delenv("STEADYFS_KEEP_PIXELS")
    (name,) = make_photos(source, 1)
    script = "import sys, steadyfs, PIL.Image as I; [I.open(sys.argv[1]).load() for _ in 'ab']; print(steadyfs.stats())"
    for options in ([], ["--keep-pixels"]):
        done = command("run", "--root", mount.path, *options, sys.executable, "-c", script, mount.path / name)
        assert f"'pixel_hits': {len(options)}" in done.stdout
    costs = report("doctor", mount.path)["source"]["pixels"]
    assert (costs["pixel_bytes"], costs["file_bytes"]) == (160 * 120 * 3, os.path.getsize(source / name))
    assert "keep_pixels: an image takes" in command("doctor", mount.path).stdout
