"""`to_mask` and `to_image`, and their values as PNG and as JSON."""

import io
import json

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image as pillow

from support.ops import allocated
from tightrope import Image, InputError, Mask, Mismatch, Pipeline, TensorType, ops
from tightrope.json_text import json_pieces
from tightrope.nodes.imaging.png import PNG_BYTES, png_pieces
from tightrope.schemas.values import Frame, size_of

sides = st.integers(1, 200)


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def photo(height, width):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


def through(pixels, *nodes):
    nodes = {f"n{index}": node for index, node in enumerate([{"op": "decode"}, *nodes])}
    with Pipeline({"inputs": {"photo": "image"}, "nodes": nodes}) as pipeline:
        (value,) = pipeline.run(pixels).values()
    return value


@given(sides, sides, st.integers(2, 20), st.integers(2, 20))
def test_scores_are_enlarged_before_the_best_is_chosen(height, width, rows, columns):
    scores = noise(rows, columns, 4) + np.float32([0, 1, -9, 0])
    enlarged = cv2.resize(scores, (width, height))
    for layout, tensor in (("nhwc", scores[None]), ("nchw", scores.transpose(2, 0, 1)[None])):
        mask = np.asarray(ops.ToMask(layout=layout).run(tensor, Frame.of_original(height, width)))
        assert_allclose(np.take_along_axis(enlarged, mask[..., None], 2)[..., 0], enlarged.max(axis=2), atol=1e-4)


@pytest.mark.parametrize(
    "geometry",
    [
        [{"op": "letterbox", "size": 300}],
        [{"op": "rotate", "degrees": 90}, {"op": "resize", "size": [400, 300]}],
        [{"op": "pad", "size": 256, "anchor": "center"}],
    ],
)
@pytest.mark.parametrize("choose", [[], [{"op": "argmax", "axis": 1}]])
def test_a_mask_comes_back_in_the_original(geometry, choose):
    classes = np.random.default_rng(0).integers(0, 3, (5, 7)).repeat(30, axis=0).repeat(30, axis=1)
    pixels = 255 * np.eye(3, dtype=np.uint8)[classes]
    mask = through(pixels, *geometry, {"op": "normalize"}, *choose, {"op": "to_mask"})
    assert np.asarray(mask).dtype == np.uint8
    assert (mask == classes).mean() > 0.995


def test_what_the_model_did_not_see_is_0():
    nodes = {"op": "center_crop", "size": 4}, {"op": "normalize", "channels": "gray"}, {"op": "to_mask"}
    mask = through(np.full((6, 10, 3), 255, np.uint8), *nodes)
    assert_array_equal(mask, np.pad(np.ones((4, 4), bool), ((1, 1), (3, 3))), strict=True)


@pytest.mark.parametrize(
    "levels", [{}, {"mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.4], "channels": "bgr"}, {"scale": 1, "layout": "nhwc"}]
)
def test_to_image_undoes_normalize(levels):
    pixels = photo(300, 250)
    assert_array_equal(through(pixels, {"op": "normalize", **levels}, {"op": "to_image", **levels}), pixels)


def test_levels_are_clipped_or_stretched():
    depths = np.float32([[[-1, 0.5, 2, 5]]])
    assert ops.ToImage().run(depths).pixels[0].T.tolist() == [[0, 128, 255, 255]] * 3
    assert ops.ToImage(stretch=True).run(depths).pixels[0, :, 0].tolist() == [0, 64, 128, 255]
    assert not ops.ToImage(stretch=True).run(np.ones((2, 2))).pixels.any()


def test_a_picture_can_come_back_in_the_original():
    pixels = cv2.resize(photo(3, 4), (400, 300))
    nodes = {"op": "letterbox", "size": 200}, {"op": "normalize"}, {"op": "to_image", "original": True}
    assert np.abs(np.asarray(through(pixels, *nodes), int) - pixels)[2:-2].max() <= 2


@pytest.mark.parametrize(
    ("op", "tensor", "side"),
    [
        (ops.ToMask(), noise(1, 300, 8, 8), 300),
        (ops.ToMask(), noise(1, 1, 8, 8), 2500),
        (ops.ToMask(), noise(1, 2, 1500, 1500), 100),
        (ops.ToImage(), noise(1, 3, 900, 900), 10),
        (ops.ToImage(original=True, stretch=True), noise(1, 8, 8), 1500),
    ],
)
def test_cost_covers_the_run(op, tensor, side):
    frame = Frame.of_original(side, side)
    assert allocated(op.run, tensor, frame) <= op.cost(tensor, frame)


def test_a_function_cannot_change_a_mask():
    def clear(mask):
        np.asarray(mask)[:] = 0

    with pytest.raises(InputError, match="read-only"):
        through(photo(4, 4), {"op": "normalize"}, {"op": "to_mask"}, {"op": "python", "call": clear})


def test_faults():
    with pytest.raises(Mismatch, match=r"\[1, 21, 8, 8\].*to_mask"):
        ops.ToImage().contract(TensorType("float32", (1, 21, 8, 8)))
    with pytest.raises(Mismatch, match=r"not float32 \[2, 3, 8, 8\]"):
        ops.ToMask().contract(TensorType("float32", (2, 3, 8, 8)))
    with pytest.raises(InputError, match="-1 to 4"):
        ops.ToMask().run(np.array([[-1, 4]]))
    for op in (ops.ToMask(), ops.ToImage()):
        with pytest.raises(InputError, match="NaN"):
            op.run(np.float32([[0, np.nan]]))


@given(st.sampled_from(["bool", "uint8", "uint16"]), sides, sides, st.integers(0, 9), st.integers(0, 9))
def test_a_mask_reads_back_from_png_and_json(dtype, height, width, top, left):
    region = np.random.default_rng(0).choice([0, 1, 300], (height // 8, width)).astype(dtype)
    mask, whole = (
        Mask(region, top + len(region) + 2, left + width + 3, top, left),
        np.pad(region, ((top, 2), (left, 3))),
    )
    assert_array_equal(mask, whole, strict=True)
    assert_array_equal(pillow.open(io.BytesIO(b"".join(png_pieces(mask)))), whole)
    assert json.loads("".join(json_pieces(mask))) == whole.tolist()


def test_large_values_are_written_in_little_memory():
    image, mask = Image(photo(700, 1000), Frame.of_original(700, 1000)), Mask(np.ones((9, 9), bool), 3000, 4000)
    assert_array_equal(pillow.open(io.BytesIO(b"".join(png_pieces(image)))), image.pixels)
    assert size_of(mask) < 1000
    for value in (image, mask):
        assert allocated(lambda picture: sum(map(len, png_pieces(picture))), value) <= PNG_BYTES
