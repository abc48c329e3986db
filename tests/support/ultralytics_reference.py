"""Run by an interpreter that has Ultralytics, as `PHOTO FOLDER CASE...`, where a case is such as `yolo11n-seg.nms`.

For each it exports a model with random weights as CASE.onnx, and saves what that library finds with it as CASE.npz.
"""

import json
import os
import sys
from pathlib import Path

photo, folder, *cases = sys.argv[1:]
os.chdir(folder)
# No telemetry, downloads or installs. The library reads all of these when it is imported.
os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=folder, YOLO_VERBOSE="false")
Path("Ultralytics").mkdir(exist_ok=True)
Path("Ultralytics/settings.json").write_text(json.dumps({"sync": False}))

import numpy as np  # noqa: E402
import torch  # noqa: E402
from PIL import Image, ImageOps  # noqa: E402
from ultralytics import YOLO, settings  # noqa: E402

assert not settings["sync"]
SIDE = 256


def random_model(name):
    """As it is made, a model scores every cell alike and near 0. This one's scores vary, and a few are high."""
    torch.manual_seed(0)
    model = YOLO(f"{name}.yaml")
    padded = ImageOps.pad(Image.open(photo).convert("RGB"), (SIDE, SIDE), color=(114,) * 3)
    pixels = torch.from_numpy(np.array(padded)).permute(2, 0, 1)[None] / 255
    for layer_name, layer in model.model.named_modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1
            torch.nn.init.constant_(layer.weight, 0.3)  # At 1, so many random layers magnify every rounding error.
        elif isinstance(layer, torch.nn.Conv2d) and layer.bias is not None and "cv3" in layer_name:
            layer.weight.data *= 8
            torch.nn.init.constant_(layer.bias, -4 if layer.out_channels > 1 else -2.5)
    with torch.no_grad():
        model.model.train()(torch.cat([pixels, pixels.flip(3)]))
    model.model.eval()
    return model


for case in cases:
    name, kind = case.split(".")
    model = random_model(name)
    nms = {"nms": True, "end2end": False}.get(kind)
    exported = model.export(format="onnx", imgsz=SIDE, simplify=False, dynamic=kind == "dynamic", nms=nms)
    Path(exported).rename(f"{case}.onnx")
    (result,) = YOLO(f"{case}.onnx", task=model.task).predict(photo, imgsz=SIDE, retina_masks=True)
    found = result.obb if result.obb is not None else result.boxes
    if found is None:
        tensors = {"probabilities": result.probs.data}
    else:
        tensors = {"score": found.conf, "index": found.cls, "box": found.xyxy}
    if result.obb is not None:
        tensors["quad"] = result.obb.xyxyxyxy
    if result.masks is not None:
        tensors["mask"] = result.masks.data.bool()
    if result.keypoints is not None:
        tensors["keypoints"] = result.keypoints.data
    np.savez_compressed(f"{case}.npz", **{key: tensor.numpy() for key, tensor in tensors.items()})
