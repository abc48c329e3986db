import io
import os
import struct
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image as pillow
from PIL import ImageFile, ImageOps

from support.data import DATA, needs_data
from tightrope.nodes.base import Mismatch
from tightrope.nodes.imaging.photo import open_photo
from tightrope.nodes.ops.decode import Decode
from tightrope.nodes.ops.normalize import Normalize
from tightrope.schemas.errors import InputError
from tightrope.schemas.types import ImageType, PhotoType, TensorType

pytestmark = pytest.mark.filterwarnings("error")
FILES = sorted([*DATA.glob("formats/*.*"), *DATA.glob("exif/*.jpg")])


def decode(source, **parameters):
    op, photo = Decode(**parameters), open_photo(source)
    image = op.run(photo)
    assert image.type == op.contract(photo.type).output
    assert image.pixels.flags.c_contiguous and image.pixels.base is None
    return image


def encode(picture, name, orientation=None, **options):
    file = io.BytesIO()
    if orientation:
        options["exif"] = pillow.Exif()
        options["exif"][0x0112] = orientation
    picture.save(file, name, **options)
    return file.getvalue()


def noise(height, width):
    return pillow.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


def distance(a, b):
    return np.abs(np.asarray(a, int) - np.asarray(b, int))


def on_white(picture):
    picture = ImageOps.exif_transpose(picture)
    if picture.mode == "I;16":
        picture = pillow.fromarray(np.rint(np.asarray(picture) / 257).astype(np.uint8))
    return pillow.alpha_composite(pillow.new("RGBA", picture.size, "white"), picture.convert("RGBA")).convert("RGB")


@needs_data
@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_every_sample_file_decodes(path):
    if path.suffix in (".heic", ".heif"):
        expected = on_white(pytest.importorskip("pillow_heif").open_heif(path).to_pillow())
    else:
        with pillow.open(path) as picture:
            expected = on_white(picture)
        with pillow.open(path) as picture:
            assert distance(decode(picture, profile=False), expected).max() <= 1
    assert distance(decode(path, profile=False), expected).max() <= 1


@needs_data
@pytest.mark.parametrize("name", ["jpg-cmyk-1", "jpg-cmyk-2"])
def test_cmyk_has_its_true_colours(name):
    assert distance(*(decode(DATA / "formats" / f"{name}.{suffix}") for suffix in ("jpg", "png"))).mean() < 2


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_orientations_come_out_upright(name, orientation):
    data = encode(noise(300, 410), name, orientation)
    assert np.array_equal(decode(data), ImageOps.exif_transpose(pillow.open(io.BytesIO(data))))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_reduced_decoding_shows_the_same_picture_in_the_same_place(orientation):
    data = encode(noise(20, 30).resize((809, 601), pillow.Resampling.BICUBIC), "JPEG", orientation, quality=98)
    whole, small = decode(data), decode(data, max_side=100)
    height, width, _ = small.pixels.shape
    assert max(height, width) == 100
    assert distance(small, pillow.fromarray(whole.pixels).resize((width, height))).mean() < 3
    assert np.allclose(small.frame.locate(np.array([width, height])), whole.pixels.shape[1::-1])


def test_a_decoded_image_passes_through_and_is_still_limited():
    image = decode(noise(40, 80))
    assert Decode().run(image) is image
    small = Decode(max_side=20).run(image)
    assert small.type == ImageType(10, 20) == Decode(max_side=20).contract(image.type).output
    assert np.allclose(small.frame.locate(np.array([20, 10])), [80, 40])


def test_alpha_is_laid_on_the_background():
    pixels = np.array([[[0, 0, 0, 0], [0, 0, 0, 255]]], np.uint8)
    for source in (pixels, pillow.fromarray(pixels), encode(pillow.fromarray(pixels), "PNG")):
        assert decode(source).pixels.tolist() == [[[255, 255, 255], [0, 0, 0]]]
    for background, expected in ((7, [7, 7, 7]), ([1, 2, 3], [1, 2, 3]), ("#ff0000", [255, 0, 0])):
        assert decode(pixels, background=background).pixels[0, 0].tolist() == expected
    with pytest.raises(ValueError, match="must be contrast, a grey level"):
        Decode(background="wite")


@pytest.mark.parametrize("ink", [0, 255])
def test_a_contrasting_background_opposes_the_visible_pixels(ink):
    pixels = np.array([[[255 - ink] * 3 + [0]] * 9 + [[ink] * 3 + [255]]], np.uint8)
    assert decode(pixels, background="contrast").pixels[0, 0].tolist() == [255 - ink] * 3


@pytest.mark.parametrize("name", ["PNG", "TIFF", "PPM"])
def test_deep_grey_is_scaled(name):
    data = encode(pillow.fromarray(np.array([[0, 32896, 65535]], np.uint16)), name)
    assert decode(data).pixels[0, :, 0].tolist() == [0, 128, 255]


@pytest.mark.parametrize("name", ["PNG", "GIF", "WEBP"])
def test_an_animation_gives_its_first_frame(name):
    red, blue = (pillow.new("RGB", (9, 5), colour) for colour in ("red", "blue"))
    data = encode(red, name, save_all=True, append_images=[blue], disposal=1, lossless=True)
    assert (decode(data).pixels == (255, 0, 0)).all()


def test_every_kind_of_source_gives_the_same_tensor(tmp_path):
    red = pillow.new("RGB", (1, 1), "red")
    red.save(path := tmp_path / "red.jpg", "PNG")  # The content decides, not the name.
    op = Normalize(mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225])
    for source in (path, str(path), path.read_bytes(), red, np.asarray(red), np.uint8([[[0, 0, 255]]])[..., ::-1]):
        assert np.allclose(op.run(decode(source)).ravel(), [2.249, -2.036, -1.804], atol=1e-3)


def test_the_result_does_not_share_the_callers_array():
    pixels = np.zeros((2, 2, 3), np.uint8)
    image = decode(pixels)
    pixels += 1
    assert not image.pixels.any()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"hello", "is not an image"),
        (b"BMW cars are not bitmaps", "is not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "is not an image"),
        (b"\xff\xd8\xff\xe0\0", "is damaged or cut off"),
        (b"GIF89a\1\0", "is damaged or cut off"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, content, cause):
    (tmp_path / "bad.jpg").write_bytes(content)
    with pytest.raises(InputError, match=f"bad.jpg {cause}"):
        open_photo(tmp_path / "bad.jpg")


def test_what_is_no_image_file_is_refused(tmp_path):
    cases = [
        (tmp_path / "gone.png", "gone.png does not exist"),
        (tmp_path, "is a folder"),
        (np.zeros((4, 4, 3), np.float32), "must be uint8"),
        (np.zeros((3, 8, 8), np.uint8), r"uint8 \[3, 8, 8\]"),
        (np.zeros((0, 8, 3), np.uint8), "has no pixels"),
        (pillow.new("F", (2, 2)), "range is unknown"),
        (7, "not int"),
    ]
    if hasattr(os, "mkfifo"):
        os.mkfifo(tmp_path / "pipe")
        cases.append((tmp_path / "pipe", "not a regular file"))
    for source, cause in cases:
        with pytest.raises(InputError, match=cause):
            open_photo(source)


def test_heic_without_its_extra_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(InputError, match=r"pip install 'tightrope\[heic\]'"):
        open_photo(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")


@pytest.mark.parametrize("lenient", [False, True])
@pytest.mark.parametrize("name", ["JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM"])
def test_a_cut_off_file_fails_whatever_the_host_has_set(monkeypatch, name, lenient):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", lenient)
    data = encode(noise(64, 64), name)
    with pytest.raises(InputError, match="cut off"):
        decode(data[: len(data) * 6 // 10])


def test_a_file_that_grows_after_it_was_priced_fails(tmp_path):
    noise(8, 8).save(path := tmp_path / "a.png")
    photo = open_photo(path)
    noise(80, 80).save(path)
    with pytest.raises(InputError, match="changed while"):
        Decode().run(photo)


def png_header(height, width):
    body = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n\0\0\0\x0d" + body + struct.pack(">I", zlib.crc32(body)) + b"\0\0\0\x09IDAT"


def test_pixel_limits_are_ours_and_need_only_the_header():
    assert open_photo(png_header(12_288, 16_384)).type == PhotoType(12_288, 16_384, "PNG")
    with pytest.raises(InputError, match="the limit is 300,000,000"):
        open_photo(png_header(20_000, 20_000))
    with pytest.raises(InputError, match="`max_pixels` is 99"):
        open_photo(png_header(10, 10), 99)


@pytest.mark.parametrize("name", ["JPEG", "PNG", "TIFF", "BMP"])
def test_pillows_own_pixel_limit_does_not_apply(monkeypatch, name):
    data = encode(noise(600, 600), name)
    monkeypatch.setattr(pillow, "MAX_IMAGE_PIXELS", 100_000)
    assert decode(data).type == ImageType(600, 600)


def test_one_unloaded_pil_image_can_be_given_to_several_threads():
    data = encode(noise(600, 600), "JPEG", quality=95)
    with ThreadPoolExecutor(4) as pool:
        images = list(pool.map(decode, [pillow.open(io.BytesIO(data))] * 8))
    assert all(np.array_equal(image, decode(data)) for image in images)


def test_a_pil_image_that_was_closed_unread_is_explained():
    with pillow.open(io.BytesIO(encode(noise(4, 4), "PNG"))) as picture:
        pass
    with pytest.raises(InputError, match="was closed before"):
        open_photo(picture)


def test_the_contract_takes_vague_types_and_refuses_others():
    assert Decode(max_side=9).contract(PhotoType()).output == ImageType()
    with pytest.raises(Mismatch):
        Decode().contract(TensorType())


def test_classifying_leaves_pillow_as_it_was_and_needs_no_opencv():
    script = """
import sys
from PIL import Image, ImageFile
before = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES
from tightrope.nodes.ops import center_crop, decode, normalize, resize
decode.Decode().fuse(resize.Resize(short_side=9)).fuse(center_crop.CenterCrop(size=8)).warm()
assert before == (Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES)
assert "cv2" not in sys.modules and "HEIF" not in Image.OPEN
"""
    subprocess.run([sys.executable, "-c", script], check=True)
