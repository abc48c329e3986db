"""`init` and then a run, against what Ultralytics itself finds with the same export. The weights are random."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from support.data import ROOT
from support.newcomer import tightrope
from tightrope import Pipeline

PYTHON = os.environ.get("TIGHTROPE_ULTRALYTICS_PYTHON")
PHOTO = ROOT / "samples" / "coffee.jpg"
TASKS = ("", "-seg", "-pose", "-obb")
DETECTORS = [f"yolo11n{task}.{kind}" for task in TASKS for kind in ("static", "dynamic", "nms")]
DETECTORS += [f"yolo26n{task}.end2end" for task in TASKS]
CLASSIFIERS = ["yolo11n-cls.static", "yolo11n-cls.dynamic"]

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not PYTHON, reason="TIGHTROPE_ULTRALYTICS_PYTHON names no Python with ultralytics"),
]


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ultralytics")
    script = Path(__file__).parents[1] / "support" / "ultralytics_reference.py"
    subprocess.run([PYTHON, script, PHOTO, folder, *DETECTORS, *CLASSIFIERS], check=True)
    return folder


def ours_and_theirs(folder, case):
    text = tightrope("init", folder / f"{case}.onnx").stdout
    assert "GUESS" not in text
    (folder / f"{case}.yaml").write_text(text)
    with Pipeline.load(folder / f"{case}.yaml") as pipeline, np.load(folder / f"{case}.npz") as theirs:
        (ours,) = pipeline.run(PHOTO).values()
        return ours, dict(theirs)


@pytest.mark.parametrize("case", DETECTORS)
def test_detectors(exports, case):
    ours, theirs = ours_and_theirs(exports, case)
    # That library keeps a box that lies wholly in the letterbox's border, and does not clip a rotated one.
    boxes = theirs["box"].clip(0, [600, 400, 600, 400])
    visible = np.flatnonzero((boxes[:, 2:] > boxes[:, :2]).all(axis=1))
    assert len(visible) > 20
    matched, agreeing, masked = set(), 0, 0
    for found in ours:
        distances = np.abs(boxes - found.box).max(axis=1) + 1e3 * np.abs(theirs["score"] - found.score)
        matched.add(index := distances.argmin())
        assert (found.index, found.score) == (theirs["index"][index], pytest.approx(theirs["score"][index], abs=1e-4))
        assert_allclose(found.box, boxes[index], atol=1)
        if "keypoints" in theirs:
            assert_allclose(np.array(found.keypoints)[:, :2], theirs["keypoints"][index, :, :2], atol=1)
            assert_allclose(np.array(found.keypoints)[:, 2], theirs["keypoints"][index, :, 2], atol=1e-4)
        if "quad" in theirs:
            assert np.abs(theirs["quad"][index, :, None] - found.quad).max(axis=2).min(axis=1).max() < 1
        if "mask" in theirs:
            agreeing += (np.asarray(found.mask) & theirs["mask"][index]).sum()
            masked += (np.asarray(found.mask) | theirs["mask"][index]).sum()
    assert matched == set(visible)
    print(case, len(ours), agreeing / max(masked, 1))
    assert agreeing >= 0.97 * masked


@pytest.mark.parametrize("case", CLASSIFIERS)
def test_classifiers(exports, case):
    ours, theirs = ours_and_theirs(exports, case)
    assert [choice.index for choice in ours] == np.argsort(-theirs["probabilities"])[:5].tolist()
    assert_allclose([choice.score for choice in ours], np.sort(theirs["probabilities"])[:-6:-1], rtol=1e-3)
