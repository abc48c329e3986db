import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from support.data import DATA, ROOT, needs_data
from support.memory import MiB
from tightrope import Pipeline

pytestmark = pytest.mark.slow

COFFEE = ROOT / "samples" / "coffee.jpg"
BLANK = Image.new("RGB", (96, 64), "grey")


def scenes():
    return sorted((DATA / "scenes").glob("*.jpg"))


def overlap(box, bbox):
    other = np.array([*bbox[:2], bbox[0] + bbox[2], bbox[1] + bbox[3]])
    common = (np.minimum(box[2:], other[2:]) - np.maximum(box[:2], other[:2])).clip(0).prod()
    return common / (np.subtract(box[2:], box[:2]).prod() + bbox[2] * bbox[3] - common)


@needs_data
def test_detect_finds_what_the_annotators_did():
    coco = json.loads((DATA / "scenes" / "instances.json").read_text())
    labels = {each["id"]: each["name"] for each in coco["categories"]}
    with Pipeline.load("detect") as pipeline:
        right = sum(
            any(
                each["image_id"] == int(path.stem)
                and labels[each["category_id"]] == best.label
                and overlap(best.box, each["bbox"]) >= 0.5
                for best in result["objects"][:1]
                for each in coco["annotations"]
            )
            for path, result in zip(scenes(), pipeline.map(scenes()), strict=True)
        )
    assert right >= 36


@needs_data
def test_detect_and_name_answers_alike_inside_the_budget(run_cli):
    lines, done = run_cli("detect-and-name", *scenes()[:3], "--memory", "384MiB")
    assert done.peak_together <= 384 * MiB
    with Pipeline.load("detect-and-name") as pipeline:
        for line in lines:
            free = pipeline.run(Path(line["input"])).to_dict()["objects"]
            assert free
            for ours, theirs in zip(line["outputs"]["objects"], free, strict=True):
                assert ours == {key: pytest.approx(value, abs=0.01) for key, value in theirs.items()}


def test_detect_and_name_loads_the_classifier_only_when_there_is_something_to_name():
    with Pipeline.load("detect-and-name") as pipeline:
        assert pipeline.run(BLANK)["objects"] == []
        assert pipeline.stats().loads == {"detr": 1}
        names = {each.label: each.name for each in pipeline.run(COFFEE)["objects"]}
        assert names["cup"] == "espresso"
        assert pipeline.stats().loads == {"detr": 1, "resnet": 1}


def test_cascade_loads_vit_only_for_a_photo_that_resnet_is_unsure_of():
    with Pipeline.load("cascade", set={"outputs": ["quick", "best"]}) as pipeline:
        sure = pipeline.run(COFFEE)
        assert sure["best"] == sure["quick"]
        assert sure["best"][0].label == "espresso"
        assert pipeline.stats().loads == {"resnet": 1}
        unsure = pipeline.run(BLANK)
        assert len(unsure["best"]) == 5
        assert unsure["best"] != unsure["quick"]
        assert pipeline.stats().loads == {"resnet": 1, "vit": 1}


def test_embed_puts_a_photo_near_its_mirror_image():
    with Image.open(COFFEE) as photo, Pipeline.load("embed") as pipeline:
        photos = [COFFEE, ImageOps.mirror(photo), Image.radial_gradient("L")]
        coffee, mirrored, other = (result["vector"][0] for result in pipeline.map(photos))
    assert coffee.shape == (384,)
    assert coffee @ coffee == pytest.approx(1)
    assert coffee @ mirrored > 0.9
    assert coffee @ other < 0.3
