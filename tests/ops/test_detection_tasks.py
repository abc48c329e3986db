"""Masks, keypoints, rotated boxes and rows in `detections`, from outputs that are written by hand."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from support.ops import allocated, bound
from tightrope import InputError, Mismatch, Record, TensorType
from tightrope.nodes.base import Context
from tightrope.ops import Detections
from tightrope.schemas.signature import Signature
from tightrope.schemas.values import Frame

# A photo of 128 by 64, letterboxed to 64 by 64.
FRAME = Frame(64, 64, 64, 128, np.array([[2, 0, 0], [0, 2, -32], [0, 0, 1.0]]))
NAMES = "{0: 'cat', 1: 'dog'}"


def columns(*candidates):
    """The output [1, width, 84] that holds these candidates."""
    output = np.zeros((1, len(candidates[0]), 84), np.float32)
    output[0, :, : len(candidates)] = np.transpose(candidates)
    return output


def rows(*objects):
    return np.pad(np.float32(objects), ((0, 300 - len(objects)), (0, 0)))[None]


def stated(task, **metadata):
    return bound(Detections(format="yolov8"), metadata={"task": task, "names": NAMES, **metadata})


@pytest.mark.parametrize("inside", [{}, {"end2end": "True"}, {"args": "{'batch': 1, 'nms': True}"}])
def test_keypoints_are_placed_and_clipped(inside):
    points = [10, 20, 0.9, 70, 30, 0.1]
    output = rows([10, 20, 30, 40, 0.75, 1, *points]) if inside else columns([20, 30, 20, 20, 0, 0.75, *points])
    (found,) = stated("pose", kpt_shape="[2, 3]", **inside).run(output, frame=FRAME)
    assert (found.box, found.label, found.score) == ([20, 8, 60, 48], "dog", 0.75)
    assert_allclose(found.keypoints, [[20, 8, 0.9], [128, 28, 0.1]])


def test_a_mask_is_cut_to_its_box_and_an_empty_one_is_dropped():
    prototypes = np.ones((1, 2, 16, 16), np.float32)
    prototypes[0, 0, :, 5:] = -1
    output = columns([20, 30, 20, 20, 0.9, 0, 1, 0], [50, 30, 9, 9, 0.8, 0, 0, -1])
    (found,) = stated("segment").run(Record(output0=output, output1=prototypes), frame=FRAME)
    expected = np.zeros((64, 128), bool)
    expected[8:48, 20:40] = True
    assert_array_equal(found.mask, expected, strict=True)


def test_the_cost_of_masks_follows_their_boxes():
    frame = Frame.of_original(2000, 2000).then(64, 64, np.diag([2000 / 64, 2000 / 64, 1]))
    op, prototypes = stated("segment"), np.ones((1, 1, 16, 16), np.float32)
    large, small = (
        Record(table=columns([32, 32, side, side, 0.9, 0, 1], [32, 32, side, side, 0, 0.9, 1]), prototypes=prototypes)
        for side in (64, 2)
    )
    assert op.cost(small, frame=frame) < allocated(op.run, large, None, frame) <= op.cost(large, frame=frame)


def test_rotated_boxes_that_cross_are_both_kept():
    quarter = math.pi / 2
    output = columns([32, 32, 20, 4, 0.9, 0, quarter], [32, 32, 20, 4, 0.8, 0, 0], [32, 32, 4, 21, 0.7, 0, 0])
    upright, flat = stated("obb").run(output, frame=FRAME)
    assert_allclose(upright.quad, [[68, 12], [68, 52], [60, 52], [60, 12]], atol=1e-4)
    assert_allclose([upright.box, flat.box], [[60, 12, 68, 52], [44, 28, 84, 36]], atol=1e-4)


def test_rows_are_sorted_named_and_chosen():
    output = rows([10, 20, 30, 40, 0.5, 0], [10, 20, 30, 40, 0.75, 0], [0, 20, 9, 40, 0.625, 1])
    op = Detections(format="rows", labels=["cat", "dog"])
    assert [(each.label, each.score) for each in op.run(output)] == [("cat", 0.75), ("dog", 0.625), ("cat", 0.5)]
    (dog,) = Detections(format="rows", classes=[1]).run(output[0], frame=FRAME)
    assert dog.box == [0, 8, 18, 48]
    assert op.run(np.zeros((0, 6), np.float32)) == []
    with pytest.raises(InputError, match="class 2, but there are only 2 names"):
        op.run(rows([10, 20, 30, 40, 0.5, 2]))


@pytest.mark.parametrize(
    ("layout", "output", "message"),
    [
        ("yolov8", rows([10, 20, 30, 40, 0.5, 0]), r"\[1, 300, 6\] holds rows.*format: rows"),
        ("yolov8", columns([20, 30, 20, 20, 0.9, *[639.6] * 51]), r"\[1, 56, 84\] has a score of 639.6.*`task`"),
        ("yolov8", columns([20, 30, 20, 20, -7]), "score of -7"),
        ("yolox", np.full((1, 84, 6), 3, np.float32), r"\[1, 84, 6\] has a score of 3"),
        ("rows", rows([0, 0.9, 10, 20, 30, 40]), r"\[1, 300, 6\] has a score of 30"),
        ("rows", rows([10, 20, 30, 40, 1, 0.5]), "whole numbers"),
        ("rows", rows([10, 20, 30, 40, np.nan, 0]), "NaN"),
        ("rows", rows([0.5, 0.5, 0.1, 0.1, 0.9, 0]), "centres and sizes"),
    ],
)
def test_values_that_cannot_be_right_fail_the_item(layout, output, message):
    with pytest.raises(InputError, match=message):
        Detections(format=layout).run(output, frame=FRAME)


@pytest.mark.parametrize(
    ("op", "shape", "message"),
    [
        (Detections(format="rows"), (1, 84, 8400), r"not float32 \[1, 84, 8400\]"),
        (stated("detect"), (1, 300, 6), r"4 \+ 2 classes.*\[1, 300, 6\].*format: rows"),
        (stated("pose"), (1, 56, 8400), r"2 classes \+ 51 for keypoints"),
        (stated("segment"), (1, 38, 8400), "two outputs"),
    ],
)
def test_a_shape_that_cannot_be_right_is_found_before_any_item(op, shape, message):
    with pytest.raises(Mismatch, match=message):
        op.contract(TensorType("float32", shape))


def test_rt_detr_gives_centres_as_fractions():
    output = rows([0.5, 0.5, 0.25, 0.5, 0.75, 1])
    (found,) = stated("detect", head="RTDETRDecoder").run(output, frame=Frame.of_original(100, 200))
    assert (found.box, found.label) == ([75, 25, 125, 75], "dog")


def test_metadata_is_applied_to_one_item_of_a_fixed_batch():
    model = Signature({}, {"y": TensorType("float32", (4, 57, 84))}, metadata={"task": "pose", "names": NAMES})
    assert (
        Detections(format="yolov8").bind(Context(None, {}, model, (TensorType("float32", (1, 57, 84)),))).task == "pose"
    )


def test_metadata_is_not_applied_to_what_another_node_has_made_of_the_output():
    model = Signature({}, {"y": TensorType("float32", (1, 57, 84))}, metadata={"task": "pose", "names": NAMES})
    op = Detections(format="yolov8").bind(Context(None, {}, model, (TensorType("float32", (1, 6, 84)),)))
    (found,) = op.run(columns([20, 30, 20, 20, 0, 0.75]))
    assert list(found) == ["box", "score", "index", "label"]
