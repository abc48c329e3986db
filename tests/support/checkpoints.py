"""Tiny seeded checkpoints of every family, laid out as timm and transformers save them."""

import json
import zlib

import numpy as np

WIDTH = 16
ENCODER = {"hidden_size": WIDTH, "num_attention_heads": 2, "num_hidden_layers": 2}
RESNET = {"model_type": "resnet", "embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 2]}
LABELS = {"id2label": {"0": "ant", "1": "bee", "2": "crème"}}


class Tensors(dict):
    def add(self, name, *shape, scale=0.3, centre=0.0):
        # RandomState, because its stream is promised never to change.
        noise = np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape)
        self[name] = (centre + scale * noise).astype(np.float32)

    def linear(self, name, *shape, bias=True):
        self.add(f"{name}.weight", *shape, scale=(4 / np.prod(shape[1:])) ** 0.5)
        if bias:
            self.add(f"{name}.bias", shape[0])

    def norm(self, name, width=WIDTH):
        self.add(f"{name}.weight", width, centre=1)
        self.add(f"{name}.bias", width)

    def conv(self, conv, norm, outputs, inputs, side):
        self.linear(conv, outputs, inputs, side, side, bias=False)
        self.norm(norm, outputs)
        self.add(f"{norm}.running_mean", outputs)
        self.add(f"{norm}.running_var", outputs, centre=1)

    def bottlenecks(self, prefix):
        def layer(name, *shape):
            self.conv(f"{prefix}{name}.convolution", f"{prefix}{name}.normalization", *shape)

        layer("embedder.embedder", 8, 3, 7)
        for stage, index, inputs, outputs in ((0, 0, 8, 16), (1, 0, 16, 32), (1, 1, 32, 32)):
            name, inner = f"encoder.stages.{stage}.layers.{index}", outputs // 4
            for number, shape in enumerate(((inner, inputs, 1), (inner, inner, 3), (outputs, inner, 1))):
                layer(f"{name}.layer.{number}", *shape)
            if inputs != outputs:
                layer(f"{name}.shortcut", outputs, inputs, 1)

    def encoder(self, prefix, patch, tokens, norms, up, down):
        self.add(f"{prefix}embeddings.cls_token", 1, 1, WIDTH)
        self.add(f"{prefix}embeddings.position_embeddings", 1, tokens, WIDTH)
        self.linear(f"{prefix}embeddings.patch_embeddings.projection", WIDTH, 3, patch, patch)
        self.norm(f"{prefix}layernorm")
        for index in range(2):
            name = f"{prefix}encoder.layer.{index}"
            for part in ("attention.query", "attention.key", "attention.value", "output.dense"):
                self.linear(f"{name}.attention.{part}", WIDTH, WIDTH)
            for norm in norms:
                self.norm(f"{name}.{norm}")
            self.linear(f"{name}.{up}", 2 * WIDTH, WIDTH)
            self.linear(f"{name}.{down}", WIDTH, 2 * WIDTH)


def timm_resnet():
    tensors, inputs = Tensors(), 64
    tensors.conv("conv1", "bn1", inputs, 3, 7)
    for stage, outputs in enumerate((8, 16, 24, 32), 1):
        for index in range(2):
            name = f"layer{stage}.{index}"
            tensors.conv(f"{name}.conv1", f"{name}.bn1", outputs, inputs, 3)
            tensors.conv(f"{name}.conv2", f"{name}.bn2", outputs, outputs, 3)
            if inputs != outputs:
                tensors.conv(f"{name}.downsample.0", f"{name}.downsample.1", outputs, inputs, 1)
            inputs = outputs
    tensors.linear("fc", 3, inputs)
    return {"architecture": "resnet18", "num_classes": 3, "label_names": ["ant", "bee", "crème"]}, tensors


def resnet():
    tensors = Tensors()
    tensors.bottlenecks("resnet.")
    tensors.linear("classifier.1", 3, 32)
    return {"architectures": ["ResNetForImageClassification"], **RESNET, **LABELS}, tensors


def vit():
    tensors = Tensors()
    tensors.encoder("vit.", 8, 17, ("layernorm_before", "layernorm_after"), "intermediate.dense", "output.dense")
    tensors.linear("classifier", 3, WIDTH)
    sizes = {"image_size": 34, "patch_size": 8, "intermediate_size": 2 * WIDTH}  # Two pixels belong to no patch.
    return {"architectures": ["ViTForImageClassification"], "model_type": "vit", **ENCODER, **sizes, **LABELS}, tensors


def dinov2():
    tensors = Tensors()
    tensors.encoder("", 28, 26, ("norm1", "norm2"), "mlp.fc1", "mlp.fc2")
    tensors.add("embeddings.mask_token", 1, WIDTH)
    for index in range(2):
        for number in (1, 2):
            tensors.add(f"encoder.layer.{index}.layer_scale{number}.lambda1", WIDTH, centre=0.6)
    sizes = {"image_size": 140, "patch_size": 28, "mlp_ratio": 2}
    return {"architectures": ["Dinov2Model"], "model_type": "dinov2", **ENCODER, **sizes}, tensors


def detr():
    tensors = Tensors()
    config = {"architectures": ["DetrForObjectDetection"], "model_type": "detr", "d_model": WIDTH, "num_queries": 5}
    config |= {"backbone_config": RESNET, **LABELS}
    tensors.bottlenecks("model.backbone.conv_encoder.model.")
    tensors.linear("model.input_projection", WIDTH, 32, 1, 1)
    tensors.add("model.query_position_embeddings.weight", 5, WIDTH, scale=2)
    for side, attentions in (("encoder", ["self_attn"]), ("decoder", ["self_attn", "encoder_attn"])):
        config |= {f"{side}_layers": 2, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 2 * WIDTH}
        for index in range(2):
            name = f"model.{side}.layers.{index}"
            for attention in attentions:
                for part in ("q", "k", "v", "out"):
                    tensors.linear(f"{name}.{attention}.{part}_proj", WIDTH, WIDTH)
                tensors.norm(f"{name}.{attention}_layer_norm")
            tensors.linear(f"{name}.fc1", 2 * WIDTH, WIDTH)
            tensors.linear(f"{name}.fc2", WIDTH, 2 * WIDTH)
            tensors.norm(f"{name}.final_layer_norm")
    tensors.norm("model.decoder.layernorm")
    tensors.linear("class_labels_classifier", 4, WIDTH)
    for index, outputs in enumerate((WIDTH, WIDTH, 4)):
        tensors.linear(f"bbox_predictor.layers.{index}", outputs, WIDTH)
    return config, tensors


def safetensors(tensors, dtype="F32"):
    header, body = {"__metadata__": {"format": "pt"}}, b""
    for name, values in tensors.items():
        stored = (
            (values.view("u4") >> 16).astype("<u2") if dtype == "BF16" else values.astype(f"<f{int(dtype[1:]) // 8}")
        )
        header[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": [len(body), len(body) + stored.nbytes]}
        body += stored.tobytes()
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + body


def checkpoint_files(config, tensors, dtype="F32", shards=1):
    """File contents by name."""
    files = {"config.json": json.dumps(config).encode()}
    if shards == 1:
        return files | {"model.safetensors": safetensors(tensors, dtype)}
    places = {name: f"part-{index % shards}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(places.values()):
        files[shard] = safetensors({name: tensors[name] for name in tensors if places[name] == shard}, dtype)
    return files | {"model.safetensors.index.json": json.dumps({"weight_map": places}).encode()}


def bert(architecture):
    """A checkpoint of the BERT family, such as RobertaForTokenClassification."""
    family, _, head = architecture.replace("Model", "For").partition("For")
    model_type = {"XLMRoberta": "xlm-roberta"}.get(family, family.lower())
    prefix = f"{model_type.removeprefix('xlm-')}." if head else ""
    config = {"architectures": [architecture], "model_type": model_type, "vocab_size": 20, **LABELS}
    config |= {"max_position_embeddings": 12, "pad_token_id": int("Roberta" in family)}
    tensors = Tensors()
    tensors.add(f"{prefix}embeddings.word_embeddings.weight", 20, WIDTH)
    tensors.add(f"{prefix}embeddings.position_embeddings.weight", 12, WIDTH)
    tensors.norm(f"{prefix}embeddings.LayerNorm")
    if family == "DistilBert":
        config |= {"dim": WIDTH, "n_heads": 2, "n_layers": 2, "hidden_dim": WIDTH}
        layers, norms = "transformer.layer", ("sa_layer_norm", "output_layer_norm")
        linears = [*(f"attention.{part}_lin" for part in ("q", "k", "v", "out")), "ffn.lin1", "ffn.lin2"]
    else:
        config |= {**ENCODER, "intermediate_size": WIDTH, "type_vocab_size": 2}
        tensors.add(f"{prefix}embeddings.token_type_embeddings.weight", 2, WIDTH)
        layers, norms = "encoder.layer", ("attention.output.LayerNorm", "output.LayerNorm")
        linears = [f"attention.{part}" for part in ("self.query", "self.key", "self.value", "output.dense")]
        linears += ["intermediate.dense", "output.dense"]
    for index in range(2):
        for name in linears:
            tensors.linear(f"{prefix}{layers}.{index}.{name}", WIDTH, WIDTH)
        for name in norms:
            tensors.norm(f"{prefix}{layers}.{index}.{name}")
    if head == "SequenceClassification":
        pooler = {"Bert": "bert.pooler.dense", "DistilBert": "pre_classifier"}.get(family, "classifier.dense")
        tensors.linear(pooler, WIDTH, WIDTH)
        tensors.linear("classifier.out_proj" if "Roberta" in family else "classifier", 3, WIDTH)
    elif head == "TokenClassification":
        tensors.linear("classifier", 3, WIDTH)
    return config, tensors
