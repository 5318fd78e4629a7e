"""open_image is a drop-in for Image.open."""

import copy
import gc
import io
import os
import pickle
import weakref

import pytest
from PIL import Image, ImageFile, ImageOps, ImageSequence, PngImagePlugin, UnidentifiedImageError

import steadyfs

from .support import encoded, picture, posix_only, write

Image.init()
pytestmark = pytest.mark.filterwarnings("ignore:.*format is deprecated")
MODES = ("RGB", "RGBA", "L", "P", "1", "CMYK", "I;16", "F")


def facts(image):
    before = (image.format, image.mode, image.size, dict(image.info), getattr(image, "n_frames", 1))
    image.load()
    return before, image.tobytes(), image.mode, image.size, image.info, image.getpalette(), image.filename


def round_trips():
    for kind in sorted(set(Image.SAVE) & set(Image.OPEN) | {"MPO"}):
        for mode in MODES:
            try:
                data = encoded(picture(size=(32, 32), mode=mode), kind)
                Image.open(io.BytesIO(data)).load()
            except Exception:  # Pillow cannot write this, or needs a program or handler to read it back
                continue
            yield pytest.param(kind, data, id=f"{kind}-{mode}")


@pytest.mark.parametrize(("kind", "data"), list(round_trips()))
def test_every_format_equals_pillows(cached, kind, data):
    suffix = next((suffix for suffix, name in Image.registered_extensions().items() if name == kind), "")
    path = write(cached / f"image{suffix}", data)
    with Image.open(path) as image:
        expected = facts(image)
    assert [facts(steadyfs.open_image(path)) for _ in range(2)] == [expected] * 2
    assert steadyfs.stats()["hits"] == 1


@pytest.mark.parametrize(("kind", "mode"), [("BMP", "L"), ("TIFF", "RGBA"), ("PPM", "L"), ("JPEG", "RGB")])
def test_decoding_never_goes_back_to_the_mount(mount, source, kind, mode):
    write(source / "a", encoded(picture(mode=mode), kind))
    image = steadyfs.open_image(mount.path / "a")
    mount.reset_counters()
    assert image.tobytes() == Image.open(source / "a").tobytes()
    assert image.filename == str(mount.path / "a")
    assert mount.counters()["lookups"] == mount.counters()["opens"] == 0


def test_draft_thumbnail_exif_and_verify(cached):
    exif = Image.Exif()
    exif[0x0112] = 6
    path = write(cached / "a.jpg", encoded(picture(size=(320, 200)), "JPEG", exif=exif))
    ours, theirs = steadyfs.open_image(path), Image.open(path)
    assert ours.draft("L", (80, 50)) == theirs.draft("L", (80, 50))
    assert (ours.size, ours.tobytes()) == ((80, 50), theirs.tobytes())
    assert ImageOps.exif_transpose(steadyfs.open_image(path)).size == (200, 320)
    small = steadyfs.open_image(path)
    small.thumbnail((32, 32))
    assert small.size == (32, 20)
    png = write(cached / "a.png", encoded(picture()))
    steadyfs.open_image(png).verify()
    loaded = steadyfs.open_image(png)
    loaded.load()
    with pytest.raises(RuntimeError, match="directly after open"):
        loaded.verify()


@pytest.mark.parametrize("kind", ["GIF", "TIFF", "PNG", "WEBP", "MPO"])
def test_frames(cached, kind):
    path = write(cached / "a", encoded(picture(), kind, save_all=True, append_images=[picture(1)]))
    with steadyfs.open_image(path) as ours, Image.open(path) as theirs:
        assert (ours.n_frames, ours.is_animated) == (2, True)
        assert [f.tobytes() for f in ImageSequence.Iterator(ours)] == [
            f.tobytes() for f in ImageSequence.Iterator(theirs)
        ]
        with pytest.raises(EOFError):
            ours.seek(2)


def test_it_pickles_copies_and_compares_as_pillows_own(cached):
    path = write(cached / "a.png", encoded(picture()))
    ours, theirs = steadyfs.open_image(path), Image.open(path)
    assert b"steadyfs._" not in pickle.dumps(ours)
    for twin in (pickle.loads(pickle.dumps(ours)), copy.deepcopy(ours)):
        assert type(twin) is type(theirs)
        assert twin == theirs
    assert ours == theirs and theirs == ours and ours != picture(1)
    assert isinstance(ours, type(theirs))
    assert repr(ours).startswith("<PIL.PngImagePlugin.PngImageFile ")


def test_arguments_are_pillows(cached):
    data = encoded(picture())
    path = write(cached / "a.png", data)
    assert steadyfs.open_image(os.fsencode(path)).filename == os.fsencode(path)
    assert steadyfs.open_image(fp=path, mode="r", formats=["PNG"]).format == "PNG"
    with path.open("rb") as file:
        with steadyfs.open_image(file) as image:
            assert image.tobytes() == picture().tobytes()
        assert not file.closed
    for arguments, error in [
        ((path, "w"), ValueError),
        ((path, "r", "PNG"), TypeError),
        ((io.StringIO("text"),), ValueError),
        ((path, "r", ["JPEG"]), UnidentifiedImageError),
        ((cached / "missing",), FileNotFoundError),
    ]:
        with pytest.raises(error):
            steadyfs.open_image(*arguments)
    closed = steadyfs.open_image(path)
    closed.close()
    with pytest.raises((ValueError, AssertionError, AttributeError)):
        closed.load()


def test_a_decompression_bomb_is_pillows_error(cached, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    with pytest.raises(Image.DecompressionBombError):
        steadyfs.open_image(write(cached / "a.png", encoded(picture())))


def test_a_plugin_of_the_users(cached, monkeypatch):
    class Grey(ImageFile.ImageFile):
        format = "GREY"

        def _open(self):
            self._size, self._mode = (2, 2), "L"
            self.tile = [getattr(ImageFile, "_Tile", lambda *fields: fields)("raw", (0, 0, 2, 2), 4, ("L", 0, 1))]

    monkeypatch.setitem(Image.OPEN, "GREY", (Grey, lambda start: start.startswith(b"GREY")))
    assert steadyfs.open_image(write(cached / "a", b"GREYabcd"), formats=["GREY"]).tobytes() == b"abcd"


def test_an_image_is_freed_without_a_collection(cached):
    image = steadyfs.open_image(write(cached / "a.png", encoded(picture())))
    image.load()
    gc.disable()
    try:
        alive = weakref.ref(image)
        del image
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(("stored", "mode"), [("RGB", "RGB"), ("L", "RGB"), ("P", "P"), ("RGBA", "L"), ("P", None)])
def test_load_image(source, stored, mode):
    path = write(source / "a.png", encoded(picture(mode=stored)))
    expected = Image.open(path).convert(mode or stored)
    image = steadyfs.load_image(path, mode)
    assert (image.mode, image.tobytes(), image.getpalette()) == (
        expected.mode,
        expected.tobytes(),
        expected.getpalette(),
    )
    image.putpixel((0, 0), image.getpixel((1, 1)))


@pytest.mark.parametrize("keep", [0, 10, 1500])
@pytest.mark.parametrize("use", ["load", "convert", "verify", "load_image"])
def test_a_corrupt_file_is_read_twice_named_and_not_kept(mount, source, keep, use):
    write(source / "bad.png", encoded(picture())[:keep])
    path = mount.path / "bad.png"
    with pytest.raises(steadyfs.CorruptImageError, match=r"bad\.png.*twice"):
        steadyfs.load_image(path) if use == "load_image" else getattr(steadyfs.open_image(path), use)()
    assert mount.counters()["opens"] == 2
    steadyfs.read_bytes(path)
    assert steadyfs.stats()["hits"] == 0


def test_a_corrupt_local_file_or_file_object_is_named(source):
    path = write(source / "bad\x1b.png".replace("\x1b", "" if os.name == "nt" else "\x1b"), encoded(picture())[:1500])
    with path.open("rb") as file:
        for given in (path, file):
            with pytest.raises(steadyfs.CorruptImageError, match="bad") as raised:
                steadyfs.load_image(given)
            assert "\x1b" not in str(raised.value)


@pytest.mark.parametrize("revalidate", ["always", "never"])
def test_bytes_that_the_mount_zeroed_once_are_read_again(mount, source, revalidate):
    steadyfs.configure(revalidate=revalidate)
    write(source / "a.png", encoded(picture()))
    write(source / "b.png", encoded(picture(), save_all=True, append_images=[picture(1), picture(2)]))
    mount.set(zero_opens=1)
    image = steadyfs.open_image(mount.path / "a.png")
    assert image.convert("RGB").tobytes() == picture().tobytes()
    assert image.filename == str(mount.path / "a.png")
    assert steadyfs.read_bytes(mount.path / "a.png") == (source / "a.png").read_bytes()
    mount.set(zero_opens=1)
    frames = ImageSequence.Iterator(steadyfs.open_image(mount.path / "b.png"))
    assert [frame.tobytes() for frame in frames] == [picture(seed).tobytes() for seed in range(3)]
    assert mount.counters()["opens"] == 4


def test_a_second_reading_keeps_the_draft_and_refuses_another_picture(cached):
    good = encoded(picture(size=(320, 200)), "JPEG")
    path = write(cached / "a.jpg", good[:5000])
    drafted, plain = steadyfs.open_image(path), steadyfs.open_image(path)
    drafted.draft("RGB", (80, 50))
    write(path, good)
    assert drafted.convert("RGB").size == (80, 50)
    write(path, encoded(picture(), "JPEG"))
    with pytest.raises(OSError, match="changed since it was opened"):
        plain.load()


def test_an_outage_is_never_called_corruption(mount, source):
    steadyfs.configure(timeout=0.2, give_up_after=0.5)
    write(source / "a.png", encoded(picture())[:1500])
    image = steadyfs.open_image(mount.path / "a.png")
    mount.set(hang=1)
    with pytest.raises(steadyfs.SourceUnavailableError):
        image.load()


def test_zeroed_bytes_are_read_again_although_truncated_images_are_allowed(mount, source, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    write(source / "a.png", encoded(picture()))
    mount.set(zero_opens=1)
    assert [steadyfs.load_image(mount.path / "a.png").tobytes() for _ in range(2)] == [picture().tobytes()] * 2


def test_so_are_those_of_a_file_from_steadyfs_open(mount, source, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    write(source / "a.png", encoded(picture()))
    mount.set(zero_opens=1)
    with steadyfs.open(mount.path / "a.png") as file:
        assert steadyfs.load_image(file).tobytes() == picture().tobytes()


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("cut", [0, 70_000])
def test_a_jpeg_of_several_buffers_whole_and_truncated(source, monkeypatch, progressive, cut):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    data = encoded(picture(size=(640, 480)), "JPEG", progressive=progressive)
    path = write(source / "a.jpg", data[: len(data) - cut])
    assert len(data) - cut > ImageFile.MAXBLOCK
    assert facts(steadyfs.open_image(path)) == facts(Image.open(path))


@posix_only
def test_an_image_from_a_pipe():
    reading, writing = os.pipe()
    with open(reading, "rb"):
        os.write(writing, encoded(picture()))
        os.close(writing)
        assert steadyfs.load_image(f"/dev/fd/{reading}").tobytes() == picture().tobytes()


def test_a_png_with_more_text_than_pillow_allows_is_not_said_to_need_replacing(source):
    text = PngImagePlugin.PngInfo()
    text.add_text("note", "x" * 2 * PngImagePlugin.MAX_TEXT_CHUNK, zip=True)
    with pytest.raises(steadyfs.CorruptImageError, match="may be sound"):
        steadyfs.open_image(write(source / "a.png", encoded(picture(), pnginfo=text)))


def test_a_files_name_does_not_decide_what_its_error_is(source):
    with write(source / "closed_eyes.png", b"no").open("rb") as file, pytest.raises(steadyfs.CorruptImageError):
        steadyfs.open_image(file)
