"""Write ResNet-50 from the hub as two models, trunk.onnx and head.onnx, with labels.txt, beside this file."""

import re
import subprocess
from pathlib import Path

import onnx

from tightrope import signature

HERE, MODEL = Path(__file__).parent, "hf://timm/resnet50.a1_in1k"

about = subprocess.check_output(["tightrope", "inspect", "--quick", MODEL], text=True)
whole = onnx.shape_inference.infer_shapes(onnx.load(re.search(r"^file: (.*)", about, re.MULTILINE)[1]))

(pooling,) = (node for node in whole.graph.node if node.op_type == "GlobalAveragePool")
features, extractor = pooling.input[0], onnx.utils.Extractor(whole)
onnx.save(extractor.extract_model(["pixel_values"], [features]), HERE / "trunk.onnx")
onnx.save(extractor.extract_model([features], ["logits"]), HERE / "head.onnx")
(HERE / "labels.txt").write_text("\n".join(signature(MODEL).labels), encoding="utf-8")
