import gc
import pickle
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile

from ninefold.data.pictures import picture as module
from ninefold.data.pictures.picture import held_picture, picture_from_bytes, picture_from_image
from ninefold.data.pictures.storage import dumps_with_pictures, loads_with_pictures
from ninefold.data.pictures.text import illustrated, only_text, pictures_in, rewritten, without_pictures
from support.pictures import file_bytes, noise, picture


def claiming(width, height):
    """A PNG file whose header has this size."""
    data = file_bytes(noise())
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def pixels(picture):
    return np.asarray(picture.images()[0])


@pytest.mark.parametrize(("kind", "options"), [("BMP", {}), ("TIFF", {}), ("WEBP", {"lossless": True})])
def test_a_picture_saved_in_another_way_is_the_same_picture(kind, options):
    assert picture_from_bytes(file_bytes(noise(), kind, **options)) is picture_from_bytes(file_bytes(noise()))
    assert picture_from_image(noise().convert("RGBA")) == picture()


def test_pictures_that_differ_in_one_pixel_or_in_shape_differ():
    changed = noise()
    changed.putpixel((3, 3), (0, 0, 0))
    blank = [Image.new("RGB", size) for size in ((2, 8), (8, 2))]
    assert len({picture_from_image(image) for image in (noise(), changed, *blank)}) == 4


def test_a_photo_is_turned_as_its_exif_says():
    exif = Image.Exif()
    exif[0x0112] = 6
    found = picture_from_bytes(file_bytes(noise(), exif=exif))
    assert (found.width, found.height) == (28, 56)
    assert (pixels(found) == np.rot90(np.asarray(noise()), -1)).all()


def test_sixteen_bits_are_scaled_and_not_clipped():
    image = Image.fromarray(np.array([[0, 25_700, 65_535]], dtype=np.uint16))
    assert pixels(picture_from_bytes(file_bytes(image)))[0, :, 0].tolist() == [0, 100, 255]


def test_a_phones_second_frame_is_no_clip():
    photo = file_bytes(noise(0), "MPO", save_all=True, append_images=[noise(1, (8, 8))])
    assert picture_from_bytes(photo).frames == 1


def test_an_animation_is_a_clip_of_its_frames():
    clip = picture_from_bytes(file_bytes(noise(0), save_all=True, append_images=[noise(1), noise(2)]))
    assert clip.frames == 3
    assert [frame.tobytes() for frame in clip.images()] == [noise(seed).tobytes() for seed in range(3)]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (lambda: claiming(10_000, 5001), "at most 50,000,000 pixels"),
        (lambda: claiming(100_000, 100_000), "at most 50,000,000 pixels"),
        (lambda: file_bytes(noise()) + bytes(20 << 20), "at most 20 MB"),
        (lambda: file_bytes(noise(), save_all=True, append_images=[noise(1), noise(2)] * 2), "at most 4 frames"),
        (lambda: file_bytes(noise(), "TIFF", save_all=True, append_images=[noise(1)]), "must have one page"),
        (lambda: b"%!PS-Adobe-3.0 EPSF-3.0\n", "must be PNG, JPEG"),
    ],
)
def test_a_file_past_a_limit_is_refused_before_it_is_decoded(data, cause, monkeypatch):
    data = data()
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    with pytest.raises(ValueError, match=cause):
        picture_from_bytes(data)


def test_a_file_that_was_cut_short_is_refused():
    with pytest.raises(ValueError, match="damaged"):
        picture_from_bytes(file_bytes(noise(), "JPEG")[:-400])


def test_copies_from_other_processes_share_one_pictures_bytes():
    sent = pickle.dumps([illustrated([picture(7, (200, 200)), f"task {number}"]) for number in range(50)])
    size = len(picture(7, (200, 200)).data)
    assert size < len(sent) < 1.1 * size
    received = [text for _ in range(3) for text in pickle.loads(sent)]
    assert len({id(pictures_in(text)[0].data) for text in received}) == 1


def test_a_picture_that_nothing_shows_is_freed_and_its_reference_is_then_text():
    text = illustrated(["a", picture(8), "b"])
    digest = text.pictures[0].digest
    assert without_pictures(text) == "a[picture]b"
    text = str(text)
    gc.collect()
    assert held_picture(digest) is None
    assert pictures_in(text) == []


def test_a_strangers_text_cannot_show_a_picture():
    shown = picture()
    assert pictures_in(repr(shown)) == [shown]
    assert pictures_in(only_text(repr(shown))) == []


def test_a_file_has_each_picture_once_and_brings_it_back():
    stored = dumps_with_pictures({"texts": [illustrated([picture(9, (90, 90))])] * 20})
    assert len(stored) < 1.5 * len(picture(9, (90, 90)).data)
    module._decoded.cache_clear()
    gc.collect()
    record = loads_with_pictures(stored)
    assert (pixels(pictures_in(record["texts"][0])[0]) == np.asarray(noise(9, (90, 90)))).all()
    assert dumps_with_pictures({"texts": ["a"]}) == '{"texts": ["a"]}'


@pytest.mark.parametrize(
    ("rewrite", "expected"),
    [(str.upper, "A[picture]B[picture]"), (lambda text: text[:13], "a[picture]b<ima"), (lambda _: "No.", "No.")],
)
def test_a_users_hook_cannot_garble_a_reference(rewrite, expected):
    text = rewritten(illustrated(["a", picture(0), "b", picture(1)]), rewrite)
    assert without_pictures(text) == expected
    assert pictures_in(text) == [picture(0), picture(1)][: expected.count("[picture]")]
