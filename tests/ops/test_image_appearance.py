"""Pictures as cameras, phones and scanners write them give what a person sees, or a message."""

import io
import struct

import numpy as np
import pytest
from PIL import ExifTags, ImageCms
from PIL import Image as pillow

from support import profiles
from support.command import named_budget, tightrope, written
from support.servers import need
from tightrope import InputError, Pipeline

GREEN, GREEN_FROM_ADOBE, GREEN_FROM_P3 = (120, 200, 70), (51, 201, 53), (89, 203, 37)
PQ, HLG = 16, 18


def pipeline_of(**parameters):
    return Pipeline({"inputs": {"photo": "image"}, "nodes": {"rgb": {"op": "decode", **parameters}}})


@pytest.fixture(scope="module")
def decode():
    with pipeline_of() as pipeline:
        yield lambda source: pipeline.run(source).rgb


def saved(colour, name, mode="RGB", **options):
    file, picture = io.BytesIO(), pillow.new(mode, (64, 64), colour)
    if name == "HEIF":
        need("pillow_heif").from_pillow(picture).save(file, quality=-1, chroma=444, **options)
    else:
        picture.save(file, name, **({} if name == "TIFF" else {"quality": 100, "lossless": True}), **options)
    return file.getvalue()


def assert_colour(pixels, expected, within=2):
    assert np.abs(pixels.astype(int) - expected).max() <= within, pixels[0, 0]


@pytest.mark.parametrize("name", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF", "HEIF"])
def test_profiles_become_srgb(decode, name):
    for profile, expected in ((profiles.ADOBE_RGB, GREEN_FROM_ADOBE), (profiles.DISPLAY_P3, GREEN_FROM_P3)):
        assert_colour(decode(saved(GREEN, name, icc_profile=profile)), expected, within=1 if name == "PNG" else 5)


def test_a_profile_applies_to_reduced_and_opened_pictures_and_can_be_turned_off(decode):
    data = saved(GREEN, "PNG", icc_profile=profiles.ADOBE_RGB)
    assert_colour(decode(pillow.open(io.BytesIO(data))), GREEN_FROM_ADOBE)
    with pipeline_of(max_side=8) as small, pipeline_of(profile=False) as stored:
        assert_colour(small.run(data).rgb, GREEN_FROM_ADOBE)
        assert_colour(stored.run(data).rgb, GREEN, within=0)


def test_the_profile_of_srgb_changes_nothing(decode):
    pixels, file = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8), io.BytesIO()
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    pillow.fromarray(pixels).save(file, "PNG", icc_profile=profile)
    assert np.array_equal(decode(file.getvalue()), pixels)


@pytest.mark.parametrize(
    ("mode", "colour", "name", "profile", "expected"),
    [
        ("L", 55, "PNG", profiles.LINEAR_GREY, 128),
        ("I;16", 55 * 257, "TIFF", profiles.LINEAR_GREY, 128),
        ("LA", (55, 128), "PNG", profiles.LINEAR_GREY, 191),
        ("P", GREEN, "PNG", profiles.ADOBE_RGB, GREEN_FROM_ADOBE),
        ("RGBA", (*GREEN, 128), "PNG", profiles.ADOBE_RGB, (153, 228, 154)),
        ("CMYK", (255, 0, 0, 128), "JPEG", profiles.press(), 119),
        ("CMYK", (255, 0, 0, 128), "TIFF", profiles.press(), 119),
        ("RGB", GREEN, "PNG", profiles.LINEAR_GREY, GREEN),
        ("RGB", GREEN, "PNG", profiles.press(), GREEN),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_kind_of_pixel_takes_its_own_kind_of_profile(decode, mode, colour, name, profile, expected):
    assert_colour(decode(saved(colour, name, mode, icc_profile=profile)), expected)


def test_a_damaged_profile_is_noted(decode, caplog):
    assert_colour(decode(saved(GREEN, "PNG", icc_profile=profiles.ADOBE_RGB[:100])), GREEN)
    assert "colour profile that cannot be read" in caplog.text


def test_a_camera_states_adobe_rgb_in_exif_alone(decode):
    exif = pillow.Exif()
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.ColorSpace: 0xFFFF, ExifTags.IFD.Interop: {1: "R03"}}
    assert_colour(decode(saved(GREEN, "JPEG", exif=exif)), GREEN_FROM_ADOBE, within=4)


def numbered(colour, name, primaries, transfer):
    if name == "PNG":
        return saved(colour, name, pnginfo=profiles.cicp_chunk(primaries, transfer))
    if name == "HEIF":
        return saved(colour, name, color_primaries=primaries, transfer_characteristics=transfer)
    before, mark, after = saved(colour, name).partition(b"colrnclx")
    return before + mark + struct.pack(">HH", primaries, transfer) + after[4:]


@pytest.mark.parametrize("name", ["PNG", "AVIF", "HEIF"])
def test_colour_spaces_that_are_stated_as_numbers(decode, name):
    assert_colour(decode(numbered(GREEN, name, 12, 13)), GREEN_FROM_P3, within=4)
    assert_colour(decode(numbered(GREEN, name, 2, 2)), GREEN)
    # BT.2408 puts an 18% grey card at 26 cd/m2, which is 38% in both, and white at 203.
    for transfer, white in ((PQ, 148), (HLG, 191)):
        assert_colour(decode(numbered((97,) * 3, name, 9, transfer)), 101, within=3)
        assert_colour(decode(numbered((white,) * 3, name, 9, transfer)), 240)
        assert_colour(decode(numbered((255,) * 3, name, 9, transfer)), 254)


def test_high_range_that_is_stated_inside_a_profile(decode):
    profile = profiles.rgb(profiles.P3_CORNERS, profiles.SRGB_CURVE, cicp=b"cicp\0\0\0\0" + bytes([12, PQ, 0, 1]))
    assert_colour(decode(saved((148,) * 3, "PNG", icc_profile=profile)), 240)


def test_an_unknown_colour_space_is_refused(decode):
    with pytest.raises(InputError, match=r"unknown colour space.*`profile: false`"):
        decode(numbered(GREEN, "PNG", 10, 13))


@pytest.mark.parametrize("name", ["TIFF", "GIF", "PNG", "WEBP", "AVIF"])
def test_a_file_with_more_pictures_is_noted_by_name(decode, tmp_path, caplog, name):
    (tmp_path / "one").write_bytes(saved("red", name))
    (tmp_path / "two").write_bytes(saved("red", name, save_all=True, append_images=[pillow.new("RGB", (64, 64))]))
    for file in ("one", "two"):
        assert_colour(decode(tmp_path / file), (255, 0, 0))
    part = "page" if name == "TIFF" else "frame"
    assert caplog.messages == [f"{tmp_path / 'two'} has more than one {part}, and only the first is read"]


def tiff(*directories, pixels=b"\x80\x80\x80"):
    """Grey pictures of 2x1 with these tags changed. Directory N lies at 256 * (N + 1)."""
    data = (b"II*\0" + struct.pack("<I", 256) + pixels).ljust(256, b"\0")
    for number, changed in enumerate(directories, start=1):
        tags = {256: 2, 257: 1, 258: 8, 259: 1, 262: 1, 273: 8, 278: 1, 279: len(pixels)} | changed
        entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in sorted(tags.items()))
        following = 256 * (number + 1) if number < len(directories) and 330 not in tags else 0
        data += (struct.pack("<H", len(tags)) + entries + struct.pack("<I", following)).ljust(256, b"\0")
    return data


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (tiff({254: 1, 50706: 1}), "RAW"),
        (tiff({254: 1, 330: 512}, {262: 32803}), "RAW"),
        (tiff({262: 32803}), "RAW"),
        (b"II*\0\x10\0\0\0CR\2\0", "RAW"),
        (b"\0\0\0\x18ftypcrx ", "RAW"),
        (b"FUJIFILMCCD-RAW ", "RAW"),
        (tiff({254: 1}, {}), "starts with a preview"),
        (tiff({258: 16, 339: 3}), "range is unknown"),
        (b"%PDF-1.7", "is a PDF"),
    ],
    ids=["dng", "nef", "pef", "cr2", "cr3", "raf", "preview", "float", "pdf"],
)
def test_what_cannot_be_shown_is_refused_as_what_it_is(decode, data, cause):
    with pytest.raises(InputError, match=cause):
        decode(data)


def test_a_thumbnail_is_not_a_page(decode, caplog):
    assert_colour(decode(tiff({}, {254: 1})), 128)
    assert not caplog.messages


def test_a_scanners_deep_greys(decode):
    assert decode(tiff({258: 12}, pixels=b"\x80\x0f\xff"))[0, :, 0].tolist() == [128, 255]
    assert decode(tiff({258: 16, 262: 0}, pixels=b"\0\0\xff\xff"))[0, :, 0].tolist() == [255, 0]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "advice"), [("JPEG", "`max_side`"), ("HEIF", "HEIC files are decoded at full size")])
def test_advice_for_a_large_photo_suits_its_format(tmp_path, name, advice):
    picture, path = pillow.new("RGB", (4000, 3000)), tmp_path / "photo"
    if name == "HEIF":
        need("pillow_heif").from_pillow(picture).save(path, enc_params={"preset": "ultrafast"})
    else:
        picture.save(path, name)
    nodes = {"rgb": {"op": "decode"}, "small": {"op": "center_crop", "size": 1}}
    spec = written({"inputs": {"photo": "image"}, "nodes": nodes}, tmp_path / "p.yaml")
    refused = tightrope("run", spec, path, "--memory", "112MiB", "--json")
    assert advice in refused.stdout
    assert ("`max_side`" in refused.stdout) == (name == "JPEG")
    budget = named_budget(refused.stdout)
    done = tightrope("run", spec, path, "--memory", budget, "--json")
    assert done.status == 0 and done.peak <= budget
