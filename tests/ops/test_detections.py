import json

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose
from PIL import Image

from support.data import DATA, needs_data
from support.ops import allocated, bound
from tightrope.nodes.base import Mismatch
from tightrope.nodes.ops.detections import Detections
from tightrope.schemas.errors import InputError
from tightrope.schemas.types import UNKNOWN, RecordType, TensorType
from tightrope.schemas.values import Frame, Record

FORMATS = ["yolox", "yolov8", "detr", "yunet", "boxes"]


def session(name):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    return onnxruntime.InferenceSession(DATA / "models" / name, options)


def infer(model, pixels):
    feed = {model.get_inputs()[0].name: pixels.transpose(2, 0, 1)[None].astype(np.float32)}
    return Record(dict(zip([each.name for each in model.get_outputs()], model.run(None, feed), strict=True)))


def stretched(image, height, width):
    to_original = np.diag([image.width / width, image.height / height, 1])
    pixels = np.asarray(image.convert("RGB").resize((width, height), Image.BILINEAR))
    return pixels, Frame(height, width, image.height, image.width, to_original)


def overlap(a, b):
    shared = np.prod(np.clip(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0, None))
    return shared / (np.prod(np.subtract(a[2:], a[:2])) + np.prod(np.subtract(b[2:], b[:2])) - shared)


def find(boxes, scores, frame=None, **parameters):
    return bound(Detections(format="boxes", **parameters)).run(np.array([boxes], float), np.array([scores]), frame)


@needs_data
def test_yolox_finds_annotated_objects():
    scenes = DATA / "scenes"
    model, op = session("yolox-nano/yolox_nano.onnx"), bound(Detections(format="yolox", labels="labels.txt"), scenes)
    coco = json.loads((scenes / "instances.json").read_text())
    names = {each["id"]: each["name"] for each in coco["categories"]}
    right = 0
    for path in sorted(scenes.glob("*.jpg"))[:20]:
        with Image.open(path) as image:
            pixels, frame = stretched(image, *(int(side * 416 / max(image.size)) for side in image.size[::-1]))
        padded = np.pad(pixels, ((0, 416 - frame.height), (0, 416 - frame.width), (0, 0)), constant_values=114)
        found = op.run(infer(model, padded[..., ::-1])["output"], frame=frame.then(416, 416, np.eye(3)))
        right += any(
            names[each["category_id"]] == best.label and overlap(best.box, [x, y, x + w, y + h]) >= 0.5
            for best in found[:1]
            for each in coco["annotations"]
            if each["image_id"] == int(path.stem)
            for x, y, w, h in [each["bbox"]]
        )
    assert right >= 18


@needs_data
@pytest.mark.parametrize(("labels", "label"), [(None, "1"), (["face"], "face"), (["BACKGROUND", "face"], "face")])
def test_ultraface_needs_no_settings_of_its_own(labels, label):
    with Image.open(DATA / "formats/hopper.png") as image:
        pixels, frame = stretched(image, 240, 320)
    outputs = infer(session("ultraface/version-RFB-320.onnx"), (pixels - 127.0) / 128)
    op = bound(Detections(format="boxes", min_score=0.7, iou=0.3, labels=labels))
    (face,) = op.run(outputs, frame=frame)
    assert_allclose(face.box, [38, 26, 87, 75], atol=1.5)
    assert (face.index, face.label) == (1, label)
    assert op.run(outputs["boxes"], outputs["scores"], frame) == [face]


@needs_data
@pytest.mark.parametrize(("file", "height", "width"), [("320_320", 320, 320), ("dynamic", 288, 352)])
def test_yunet_gives_landmarks(file, height, width):
    with Image.open(DATA / "formats/hopper.png") as image:
        pixels = np.pad(np.asarray(image), ((0, height - 128), (0, width - 128), (0, 0)))
    frame = Frame.of_original(128, 128).then(height, width, np.eye(3))
    outputs = infer(session(f"yunet/yunet_n_{file}.onnx"), pixels[..., ::-1])
    op = Detections(format="yunet", min_score=0.6)
    (face,) = op.run(outputs, frame=frame)
    assert_allclose(face.box, [41, 26, 84, 77], atol=1.5)
    assert (face.label, face.score) == ("face", pytest.approx(0.86, abs=0.02))
    left_eye, right_eye, nose, left_lip, right_lip = face.landmarks
    assert 41 < left_eye[0] < nose[0] < right_eye[0] < 84
    assert 26 < left_eye[1] < nose[1] < min(left_lip[1], right_lip[1]) < 77
    assert allocated(op.run, outputs, None, frame) <= op.cost(outputs, frame=frame)


def test_yolov8_boxes_return_through_the_letterbox():
    output = np.zeros((1, 6, 50), np.float32)
    output[0, :, 7] = [640, 473, 200, 100, 0.1, 0.75]
    frame = Frame(1280, 1280, 1571, 3775, np.array([[2.5, 0, 0], [0, 2.5, -373 * 2.5], [0, 0, 1]]))
    (found,) = Detections(format="yolov8", labels=["cat", "dog"]).run(output, frame=frame)
    assert found.to_dict() == {"box": [1350, 125, 1850, 375], "score": 0.75, "index": 1, "label": "dog"}


def test_detr_ignores_no_object_and_suppresses_only_when_asked():
    outputs = Record(
        logits=np.log([[[0.1, 0.7, 0.2], [0.05, 0.9, 0.05], [0.1, 0.1, 0.8]]]),
        pred_boxes=np.array([[[0.5, 0.5, 0.5, 0.5]] * 3]),
    )
    frame = Frame.of_original(100, 200)
    found = bound(Detections(format="detr"), labels=("cat", "dog")).run(outputs, frame=frame)
    assert [(each.label, round(each.score, 6)) for each in found] == [("dog", 0.9), ("dog", 0.7)]
    assert found[0].box == [50, 25, 150, 75]
    assert len(Detections(format="detr", iou=0.5).run(outputs, frame=frame)) == 1


def test_boxes_off_the_picture_go_with_their_scores_and_labels():
    boxes = [[12, 0, 15, 5], [2, -2, 6, 5], [5, 5, 1, 1], [0, 0, np.inf, 4], [0, np.nan, 4, 4]]
    scores = [[0.9, 0], [0, 0.8], *[[0.95, 0]] * 3]
    (found,) = find(boxes, scores, Frame.of_original(10, 10), labels=["a", "b"], max=1)
    assert found.to_dict() == {"box": [2, 0, 6, 5], "score": 0.8, "index": 1, "label": "b"}


def test_a_turned_frame_gives_ordered_corners():
    frame = Frame(20, 10, 10, 20, np.array([[0, -1, 20], [1, 0, 0], [0, 0, 1.0]]))
    assert find([[1, 2, 4, 8]], [0.9], frame)[0].box == [12, 1, 18, 4]


def test_suppression_is_greedy_and_within_a_class():
    boxes = [[0, 0, 10, 10], [3, 0, 13, 10], [6, 0, 16, 10], [0, 0, 10, 10]]
    scores = [[0.9, 0], [0.8, 0], [0.7, 0], [0, 0.6]]
    assert [each.score for each in find(boxes, scores)] == [0.9, 0.7, 0.6]
    assert [each.score for each in find(boxes, scores, iou=1, max=2)] == [0.9, 0.8]
    assert [each.score for each in find(boxes, scores, labels=["a", "b"], classes="b", max=1)] == [0.6]
    assert [each.score for each in find(boxes, scores, classes=[0], min_score=0.75)] == [0.9]


def test_units_and_background_can_be_stated():
    arguments = [[0, 0, 1, 0.5]], [[0.6, 0.4]], Frame.of_original(10, 20)
    assert [(each.box, each.index) for each in find(*arguments)] == [([0, 0, 20, 5], 1)]
    assert [(each.box, each.index) for each in find(*arguments, normalized=False, background=False)] == [
        ([0, 0, 1, 0.5], 0)
    ]
    assert find(*arguments, labels=["cat", "dog"])[0].label == "cat"


def test_nothing_found_is_an_empty_list():
    frame = Frame.of_original(32, 32)
    assert Detections(format="yolox").run(np.zeros((1, 21, 6), np.float16), frame=frame) == []
    assert Detections(format="boxes").run(np.zeros((1, 0, 4)), np.zeros((1, 0, 3)), frame) == []


def test_bad_values_fail_the_item():
    with pytest.raises(InputError, match="NaN"):
        find([[0, 0, 5, 5]], [np.nan])
    with pytest.raises(InputError, match=r"21 rows.*64x64.*84 cells"):
        Detections(format="yolox").run(np.zeros((1, 21, 6)), frame=Frame.of_original(64, 64))


@pytest.mark.parametrize("layout", FORMATS)
def test_an_unknown_input_gives_the_fields(layout):
    output = Detections(format=layout, max=7).contract(UNKNOWN).output
    assert output.most == 7
    assert list(output.element.fields) == ["box", "score", "index", "label"] + ["landmarks"] * (layout == "yunet")


@pytest.mark.parametrize(
    ("parameters", "given", "message"),
    [
        ({"format": "yolox"}, TensorType("float32", (1, 100, 4)), "5 \\+ classes"),
        ({"format": "yolox", "labels": ["a"]}, TensorType("float32", (1, None, 85)), "80 classes.*1 names"),
        ({"format": "yolox", "classes": [80]}, TensorType("float32", (1, None, 85)), "0 to 79"),
        ({"format": "yunet"}, RecordType({"cls_8": UNKNOWN}), "no obj_8"),
        ({"format": "detr"}, RecordType({"a": UNKNOWN, "b": UNKNOWN}), "among a, b"),
        (
            {"format": "boxes"},
            RecordType({"boxes": TensorType(None, (1, 9, 4)), "scores": TensorType(None, (1, 8))}),
            "for each box",
        ),
    ],
)
def test_mismatches(parameters, given, message):
    with pytest.raises(Mismatch, match=message):
        Detections(**parameters).contract(given)


def test_an_unknown_class_name_is_found_before_any_item():
    with pytest.raises(ValueError, match="did you mean 'person'"):
        bound(Detections(format="detr", classes=["persn"]), labels=("person", "car"))
    with pytest.raises(ValueError, match="give `labels`"):
        bound(Detections(format="yolox", classes=["person"]))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("classes", [1, 80])
@pytest.mark.parametrize("layout", ["yolox", "yolov8", "detr", "boxes"])
def test_cost_covers_a_run_in_which_everything_passes(layout, classes, dtype):
    rows = np.random.default_rng(0).uniform(0.1, 1, (1, 8400, 5 + classes)).astype(dtype)
    pair = Record(boxes=rows[..., :4] + np.array([0, 0, 1, 1], dtype), scores=rows[..., 4:])
    output = {"yolox": rows, "yolov8": rows.transpose(0, 2, 1).copy()}.get(layout, pair)
    op, frame = Detections(format=layout, min_score=0, iou=0.99), Frame.of_original(640, 640)
    assert len(op.run(output, frame=frame)) == 100
    assert allocated(op.run, output, None, frame) <= op.cost(output, frame=frame)
