import os
import subprocess
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.quantization import quantize_dynamic

from support import checkpoints
from tightrope.runtime.models.hub import build_local, fetch_file
from tightrope.schemas.errors import PipelineError

TORCH_PYTHON = os.environ.get("TIGHTROPE_TORCH_PYTHON")
SIZES = {"timm_resnet": (70, 45), "resnet": (70, 45), "vit": (34, 34), "dinov2": (224, 224), "detr": (70, 45)}
PUBLISHED = {
    "timm/resnet18.a1_in1k": (224, 224),
    "timm/resnet50.a1_in1k": (225, 301),
    "microsoft/resnet-50": (224, 224),
    "google/vit-base-patch16-224": (224, 224),
    "facebook/dinov2-small": (224, 224),
    "facebook/detr-resnet-50": (330, 427),
}
# The last three values of each output, as PyTorch 2.13 computes them for the tiny checkpoints.
FROM_TORCH = {
    "timm_resnet": {"logits": [1.02091, -3.07873, -4.96029]},
    "resnet": {"logits": [-3.47493, 2.28375, 1.83475]},
    "vit": {"logits": [-0.12959, -1.89699, -1.55391]},
    "dinov2": {"last_hidden_state": [-0.83377, 0.24939, 0.14638], "pooler_output": [1.00337, -0.18189, 0.31696]},
    "detr": {"logits": [-0.84616, -1.58068, -1.26853], "pred_boxes": [0.25235, 0.52801, 0.20411]},
}

families = pytest.mark.parametrize("family", SIZES)


def tiny(family):
    return getattr(checkpoints, family)()


def build(folder, files):
    (folder / "model").mkdir(parents=True)
    (folder / "built").mkdir()
    for name, content in files.items():
        (folder / "model" / name).write_bytes(content)
    return build_local(folder / "model", folder / "built")


def build_tiny(folder, family, **changes):
    config, tensors = tiny(family)
    return build(folder, checkpoints.checkpoint_files(config | changes, tensors))


def pixels(size):
    return np.random.RandomState(0).uniform(-2, 2, (2, 3, *size)).astype(np.float32)


def run(path, images, options=None):
    session = onnxruntime.InferenceSession(path, options)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, {"pixel_values": images}), strict=True))


@families
def test_gives_what_pytorch_gave_whatever_the_batch(tmp_path, family):
    path, images = build_tiny(tmp_path, family).path, pixels(SIZES[family])
    for batch in (images, images[1:]):
        outputs = run(path, batch)
        assert outputs.keys() == FROM_TORCH[family].keys()
        for name, values in outputs.items():
            assert len(values) == len(batch)
            np.testing.assert_allclose(values.ravel()[-3:], FROM_TORCH[family][name], atol=1e-4, rtol=1e-5)


@families
def test_graph_is_standard_fully_typed_and_movable(tmp_path, family):
    build_tiny(tmp_path, family)
    path = (tmp_path / "built").rename(tmp_path / "moved") / "model.onnx"
    onnx.checker.check_model(path, full_check=True)
    graph = onnx.load(path, load_external_data=False).graph
    typed = {each.name for each in (*graph.value_info, *graph.output) if each.type.tensor_type.HasField("shape")}
    assert typed == {node.output[0] for node in graph.node}
    assert {node.domain for node in graph.node} == {""}
    assert max(len(tensor.raw_data) for tensor in graph.initializer) < 100


@pytest.mark.parametrize("family", ["vit", "dinov2"])
def test_onnxruntime_fuses_the_activations(tmp_path, family):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "built" / "optimised.onnx")
    run(build_tiny(tmp_path, family).path, pixels(SIZES[family]), options)
    ops = Counter(node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node)
    assert (ops["BiasGelu"], ops["Gelu"], ops["Shape"]) == (2, 0, 0)


def test_the_dynamic_quantiser_takes_every_linear_layer(tmp_path):
    path, images = build_tiny(tmp_path, "vit").path, pixels(SIZES["vit"])
    quantize_dynamic(path, tmp_path / "int8.onnx", reduce_range=True)
    assert Counter(node.op_type for node in onnx.load(tmp_path / "int8.onnx").graph.node)["MatMulInteger"] == 14
    np.testing.assert_allclose(run(tmp_path / "int8.onnx", images)["logits"], run(path, images)["logits"], atol=0.2)


@pytest.mark.parametrize(("dtype", "shards"), [("F16", 1), ("BF16", 1), ("F64", 1), ("F32", 3)])
def test_storage_does_not_change_the_model(tmp_path, dtype, shards):
    config, tensors = tiny("vit")
    exact = {name: np.round(values * 64) / 64 for name, values in tensors.items()}  # In every dtype.
    build(tmp_path / "a", checkpoints.checkpoint_files(config, exact))
    build(tmp_path / "b", checkpoints.checkpoint_files(config, exact, dtype, shards))
    for name in ("model.onnx", "model.onnx_data"):
        assert (tmp_path / "a/built" / name).read_bytes() == (tmp_path / "b/built" / name).read_bytes()


@pytest.mark.parametrize(
    ("family", "changes", "labels"),
    [
        ("vit", {}, ("ant", "bee", "crème")),
        ("vit", {"id2label": {"2": "c", "0": "a"}}, ("a", "1", "c")),
        ("timm_resnet", {}, ("ant", "bee", "crème")),
        ("timm_resnet", {"label_names": None}, ()),
        ("dinov2", {}, ()),
    ],
)
def test_labels(tmp_path, family, changes, labels):
    assert build_tiny(tmp_path, family, **changes).labels == labels


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("timm_resnet", {"architecture": "resnet50d"}, "(?s)'resnet50d'.*optimum-cli export onnx --model /"),
        ("timm_resnet", {"global_pool": "max"}, "(?s)global_pool = 'max'.*optimum-cli"),
        ("timm_resnet", {"model_args": {"act_layer": "silu"}}, "model_args"),
        ("timm_resnet", {"architecture": "resnet34"}, "no tensor 'layer1.2"),
        ("resnet", {"downsample_in_bottleneck": True}, "downsample_in_bottleneck"),
        ("vit", {"hidden_act": "relu"}, "hidden_act = 'relu'"),
        ("vit", {"image_size": 64}, "does not describe these weights"),
        ("vit", {"num_attention_heads": 0}, "does not describe these weights"),
        ("vit", {"id2label": {"cat": "0"}}, "labels in config.json"),
        ("dinov2", {"use_swiglu_ffn": True}, "use_swiglu_ffn"),
        ("detr", {"dilation": True}, "dilation"),
        ("detr", {"backbone_config": {"model_type": "swin"}}, "backbone = 'swin'"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(tmp_path, family, changes, message):
    with pytest.raises(PipelineError, match=message):
        build_tiny(tmp_path, family, **changes)


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("model.safetensors", lambda content: content[:-5], "model.safetensors.*cut short"),
        ("model.safetensors", lambda content: b"", "whole header"),
        ("model.safetensors", lambda content: b"version https://git-lfs", "whole header"),
        ("model.safetensors", lambda content: content.replace(b'"F32"', b'"I32"'), "is I32"),
        ("model.safetensors", lambda content: content.replace(b'"F32"', b'"F16"'), "damaged"),
        ("model.safetensors", None, "the folder has no model.safetensors"),
        ("config.json", lambda content: content[:-1], "config.json as JSON"),
        ("config.json", lambda content: content.replace(b"image_size", b"size"), "lacks the setting 'image_size'"),
        ("config.json", None, "config.json"),
    ],
)
def test_a_damaged_folder_is_explained(tmp_path, file, damage, message):
    files = checkpoints.checkpoint_files(*tiny("vit"))
    content = files.pop(file)
    with pytest.raises(PipelineError, match=message):
        build(tmp_path, files | ({file: damage(content)} if damage else {}))


@pytest.mark.skipif(not TORCH_PYTHON, reason="TIGHTROPE_TORCH_PYTHON names no Python with torch, transformers and timm")
def test_agrees_with_pytorch(tmp_path):
    for family in SIZES:
        build_tiny(tmp_path / family, family)
    for name in PUBLISHED:
        (tmp_path / name / "built").mkdir(parents=True)
        fetch_file(f"hf://{name}/config.json")
        (tmp_path / name / "model").symlink_to(fetch_file(f"hf://{name}/model.safetensors").parent)
        build_local(tmp_path / name / "model", tmp_path / name / "built")
    sizes = SIZES | PUBLISHED
    for name, size in sizes.items():
        np.save(tmp_path / name / "pixels.npy", pixels(size))
    script = Path(__file__).parent / "support" / "torch_reference.py"
    subprocess.run([TORCH_PYTHON, script, *(tmp_path / name for name in sizes)], check=True)

    errors = {}
    for name, size in sizes.items():
        with np.load(tmp_path / name / "torch.npz") as expected:
            for output, values in run(tmp_path / name / "built/model.onnx", pixels(size)).items():
                assert values.shape == expected[output].shape
                errors[name, output] = np.abs(values - expected[output]).max()
                print(f"{name} {output}: {errors[name, output]:.1e}")
    assert all(error < 1e-3 for error in errors.values()), errors
