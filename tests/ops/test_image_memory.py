"""What each op says it will cost, against the resident memory that it takes in a fresh process."""

import subprocess
import sys

import pytest
from PIL import Image as pillow

from support import profiles
from support.data import DATA, needs_data

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
MIB = 1 << 20

PRELUDE = """
import sys
from pathlib import Path

def resident(field):
    return 1024 * int(Path("/proc/self/status").read_text().split(field)[1].split()[0])

def start():
    Path("/proc/self/clear_refs").write_text("5")
    return resident("VmRSS:")
"""
OPS = """
import numpy as np
from tightrope.nodes.imaging.photo import open_photo
from tightrope.nodes.ops.center_crop import CenterCrop
from tightrope.nodes.ops.crop import Crop
from tightrope.nodes.ops.decode import Decode
from tightrope.nodes.ops.letterbox import Letterbox
from tightrope.nodes.ops.normalize import Normalize
from tightrope.nodes.ops.pad import Pad
from tightrope.nodes.ops.resize import Resize
from tightrope.nodes.ops.rotate import Rotate
from tightrope.schemas.values import Frame, Image

def blank(height=1500, width=2000):
    return Image(np.full((height, width, 3), 7, np.uint8), Frame.of_original(height, width))

op, *values = eval(sys.argv[1])
op.warm()
before = start()
op.run(*values)
print(resident("VmHWM:") - before, op.cost(*values))
"""
VIDEO = """
import cv2
from tightrope.nodes.imaging.video import decoder_bytes, frames

before = start()
cost = decoder_bytes(sys.argv[1])
for frame in frames(sys.argv[1], every=5):
    pass
print(resident("VmHWM:") - before, cost)
"""


def measure(script, argument):
    done = subprocess.run([sys.executable, "-c", PRELUDE + script, argument], stdout=subprocess.PIPE, check=True)
    return map(int, done.stdout.split())


def assert_bounded(call, slack=1.6):
    grown, cost = measure(OPS, call)
    assert grown <= cost <= slack * grown + 8 * MIB


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "mode", "options", "op"),
    [
        ("a.jpg", "RGB", {}, "Decode()"),
        ("a.jpg", "RGB", {}, "Decode(max_side=250)"),
        ("a.jpg", "RGB", {}, "Decode().fuse(Resize(short_side=235)).fuse(CenterCrop(size=224))"),
        ("a.jpg", "CMYK", {"progressive": True}, "Decode(max_side=250)"),
        ("a.png", "RGBA", {}, "Decode(background='contrast')"),
        ("a.webp", "RGB", {"method": 0}, "Decode(max_side=250)"),
        ("a.tif", "RGB", {"compression": "tiff_lzw", "strip_size": 1 << 30}, "Decode(max_side=250)"),
        ("a.avif", "RGB", {"speed": 10}, "Decode(max_side=250)"),
    ],
)
def test_decoding(tmp_path, name, mode, options, op):
    pillow.radial_gradient("L").resize((2000, 1500)).convert(mode).save(tmp_path / name, **options)
    assert_bounded(f"{op}, open_photo({str(tmp_path / name)!r})")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        ("a.jpg", "RGB", {"icc_profile": profiles.ADOBE_RGB}),
        ("a.png", "RGBA", {"icc_profile": profiles.DISPLAY_P3}),
        ("a.png", "RGBA", {"pnginfo": profiles.cicp_chunk(9, 18)}),
        ("a.jpg", "CMYK", {"icc_profile": profiles.press(grid=17)}),
    ],
    ids=["adobe", "p3", "hlg", "cmyk"],
)
def test_converting_colours(tmp_path, name, mode, options):
    pillow.radial_gradient("L").resize((2000, 1500)).convert(mode).save(tmp_path / name, **options)
    assert_bounded(f"Decode(), open_photo({str(tmp_path / name)!r})")


@needs_data
def test_decoding_a_phones_heic():
    pytest.importorskip("pillow_heif")
    assert_bounded(f"Decode(), open_photo({str(DATA / 'formats' / 'arrow.heic')!r})", slack=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        "Resize(size=2000, filter='lanczos'), blank(100, 100)",
        "Resize(size=1200, filter='area'), blank()",
        "Resize(size=2000).fuse(Normalize(layout='nhwc')), blank()",
        "Resize(size=8), blank(20_000, 9)",
        "Resize(size=8), blank(9, 20_000)",
        "Resize(size=[300, 1900], filter='bicubic'), blank()",
        "Letterbox(size=1280, antialias=False), blank()",
        "Normalize(layout='nhwc'), blank()",
        "Pad(size=2500), blank()",
        "Rotate(degrees=90), blank()",
        "Rotate(degrees=30), blank()",
        "Crop(), blank(), [[0, 99], [1800, 0], [1900, 1400], [50, 1300]]",
    ],
)
def test_the_other_ops(call):
    assert_bounded(call)


@needs_data
def test_reading_a_video():
    grown, cost = measure(VIDEO, DATA / "video" / "car-detection.mp4")
    assert grown <= cost <= 3 * grown
