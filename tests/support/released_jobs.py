"""The jobs that the released version left half done in tests/released/job, and their inputs."""

import os
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

# The arguments of `tightrope run`, by the name of the results file.
JOBS = {
    "photos.jsonl": ["colour.yaml", "photos"],
    "frames.jsonl": ["count.yaml", "clip.avi", "--every", "2"],
    "words.jsonl": ["join.yaml", "one", "twö", "three", "four", "--input", "b=!", "--show", "a"],
}


def write_inputs():
    """Make the jobs' inputs in the current folder. One photo is empty, and one has a name that is not UTF-8."""
    Path("photos").mkdir()
    Path("photos/b.png").touch()
    colours = {"a": "red", os.fsdecode(b"c\xe9"): "lime", "d": "blue", "e": "red"}
    for name, colour in colours.items():
        Image.new("RGB", (8, 8), colour).save(f"photos/{name}.png")
    video = cv2.VideoWriter("clip.avi", cv2.VideoWriter_fourcc(*"MJPG"), 30, (32, 32))
    for number in range(10):
        video.write(np.full((32, 32, 3), number * 20, np.uint8))
    video.release()
