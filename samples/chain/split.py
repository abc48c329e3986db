"""Write ResNet-50 from the hub as two models, trunk.onnx and head.onnx, with labels.txt, beside this file."""

import tempfile
from pathlib import Path

import onnx

from tightrope.runtime.models.hub import fetch_model

HERE = Path(__file__).parent

with tempfile.TemporaryDirectory() as folder:
    fetched = fetch_model("hf://timm/resnet50.a1_in1k", Path(folder))
    whole = onnx.shape_inference.infer_shapes(onnx.load(fetched.path))

(pooling,) = (node for node in whole.graph.node if node.op_type == "GlobalAveragePool")
features, extractor = pooling.input[0], onnx.utils.Extractor(whole)
onnx.save(extractor.extract_model(["pixel_values"], [features]), HERE / "trunk.onnx")
onnx.save(extractor.extract_model([features], ["logits"]), HERE / "head.onnx")
(HERE / "labels.txt").write_text("\n".join(fetched.labels), encoding="utf-8")
